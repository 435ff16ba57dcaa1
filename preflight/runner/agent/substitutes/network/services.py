"""Libraries that need more than a plain success from their servers. Each is steered to a mode that it has itself."""

from __future__ import annotations

import os
from functools import partial, wraps
from typing import Any

from ...fence import HELD, Fence
from ...imports import after_import


def install(fence: Fence) -> None:
    """Follow each library once it is imported. What the script passes would outrank any variable."""
    after_import("huggingface_hub.constants", _use_plain_http)
    if fence.is_up:
        after_import("wandb", partial(_disable_wandb, fence))
        after_import("comet_ml", partial(_disable_comet, fence))
        after_import("mlflow.tracking._tracking_service.utils", partial(_keep_mlflow_here, fence, "tracking"))
        after_import("mlflow.tracking._model_registry.utils", partial(_keep_mlflow_here, fence, "registry"))


def _use_plain_http(constants: Any) -> None:
    """The Hub's native clients get no pass, and nothing could tell what they have downloaded."""
    constants.HF_HUB_DISABLE_XET = True
    constants.HF_HUB_ENABLE_HF_TRANSFER = False


def _forcing(fence: Fence, service: str, real: Any, **forced: Any) -> Any:
    @wraps(real)
    def call(*arguments: Any, **options: Any) -> Any:
        fence.append(HELD, f"logging {service}")
        return real(*arguments, **{**options, **forced})

    return call


def _disable_wandb(fence: Fence, wandb: Any) -> None:
    if hasattr(wandb, "init"):  # or it is only the folder with a project's logs
        wandb.init = _forcing(fence, "W&B", wandb.init, mode="disabled")
        wandb.login = lambda *arguments, **options: True


def _disable_comet(fence: Fence, comet: Any) -> None:
    comet.Experiment.__init__ = _forcing(fence, "Comet", comet.Experiment.__init__, disabled=True)
    if hasattr(comet, "start"):
        comet.start = _forcing(fence, "Comet", comet.start, online=False)


def _keep_mlflow_here(fence: Fence, store: str, utils: Any) -> None:
    """Its client reads back what it has logged, so it gets a store. One of files needs no further package."""

    def resolve(*arguments: Any, **options: Any) -> str:
        fence.append(HELD, "logging MLflow")
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        return "file://" + os.path.join(fence.folder, "mlruns")

    setattr(utils, f"_resolve_{store}_uri", resolve)
