"""Traces a training step: on the virtual GPU if this torch can use it, and otherwise on fake tensors."""

from __future__ import annotations

import importlib
import logging
import os
import sys
import traceback
from types import ModuleType
from typing import Any, Callable

import torch

from .trace_models import Untraceable

DEVICE_PACKAGE = "_preflight_virtual"


def main(step: dict[str, Any], send: Callable[[Any], None]) -> None:
    """Send the model's parameter counts and a peak for each batch size, or why there are none."""
    logging.disable(logging.ERROR)  # fake tensors log a traceback beside each exception
    try:
        if step["virtual_agent"] and _install_virtual_gpu(step["virtual_agent"]):
            from .trace_virtual import trace
        else:
            from .trace_fake import trace
        send(trace(step))
    except Untraceable as error:
        send({"error": f"{error}{_place_of(error.__cause__)}", "cure": error.cure})
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        send({"error": f"{type(error).__name__}: {first_line}{_place_of(error)}"})


def _install_virtual_gpu(folder: str) -> bool:
    package = sys.modules[DEVICE_PACKAGE] = ModuleType(DEVICE_PACKAGE)
    package.__path__ = [folder]
    device = importlib.import_module(f"{DEVICE_PACKAGE}.device")
    if not device.is_present():
        return False
    device.install()
    return True


def _place_of(error: BaseException | None) -> str:
    """The last line that is neither torch's nor ours."""
    preflight = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    folders = (os.path.dirname(torch.__file__) + os.sep, preflight + os.sep, "<")
    stack = traceback.extract_tb(error.__traceback__) if error else []
    frames = [frame for frame in stack if not frame.filename.startswith(folders)]
    return f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
