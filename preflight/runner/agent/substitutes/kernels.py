"""Stands in for kernels that are only fetched or compiled for the card. The virtual GPU would not run them anyway."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import torch

from ..imports import after_import
from ..tensors import tensors_in
from . import blanks, flash_attention, stand_ins

_DEEPSPEED_OPTIMIZERS = re.compile(r"(cpu|fused)_(adam|adagrad|lion|lamb)")
_HUB_KERNELS = "Hub kernels that could not be fetched"


def install() -> None:
    """Patch the libraries that load such kernels."""
    after_import("kernels", _patch_hub_kernels)
    after_import("deepspeed.ops.op_builder.builder", _patch_deepspeed)
    flash_attention.install()


def _patch_hub_kernels(module: Any) -> None:
    """A model whose layers are not replaced keeps its own, which take as much memory or more."""
    real_kernelize, real_get_kernel = getattr(module, "kernelize", None), module.get_kernel

    def kernelize(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _HUB_KERNELS in stand_ins.noted:  # transformers asks again at each change of mode
            return model
        try:
            return real_kernelize(model, *args, **kwargs)  # type: ignore[misc]
        except (OSError, ValueError) as error:
            if not _came_of_fetching(error):
                raise
            stand_ins.note(_HUB_KERNELS)
            return model

    @functools.wraps(real_get_kernel)
    def get_kernel(name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return real_get_kernel(name, *args, **kwargs)
        except (OSError, ValueError) as error:
            if not flash_attention.is_its_name(name):
                stand_ins.note(_HUB_KERNELS)
            raise FileNotFoundError(str(error)) from error  # the one on which callers use their own code

    module.get_kernel = get_kernel
    if real_kernelize:
        module.kernelize = kernelize


def _came_of_fetching(error: BaseException) -> bool:
    from traceback import walk_tb

    return any(frame.f_code.co_name.endswith("load") for frame, _ in walk_tb(error.__traceback__))


def _patch_deepspeed(module: Any) -> None:
    real_load = module.OpBuilder.load

    @functools.wraps(real_load)
    def load(builder: Any, *args: Any, **kwargs: Any) -> Any:
        if not _DEEPSPEED_OPTIMIZERS.fullmatch(builder.name):
            return real_load(builder, *args, **kwargs)
        stand_ins.note(f"DeepSpeed's {builder.name}")
        return _OptimizerKernels()

    module.OpBuilder.load = load


class _OptimizerKernels:
    """They allocate nothing: Python has made their state. Each query for a feature or a block's size is told 1."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _update


def _update(*args: object) -> int:
    tensor: torch.Tensor
    for tensor in filter(blanks.is_in_ram, tensors_in(args)):
        blanks.taint(tensor)
    return 1
