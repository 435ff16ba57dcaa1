"""Sets the virtual GPU up in this process, and reports what happened on it."""

from __future__ import annotations

import ctypes
import re
from types import CodeType
from typing import Any

import torch

from ...events import DeviceState
from .. import blame, dispatch, frames, hooks
from ..observers.gpu import peak
from . import library
from .values import shadows
from .values.computing import Values

MOST_LINES = 20

_OUT_OF_MEMORY = re.compile(r"OutOfMemory|out of memory|(\b|_)oom(\b|_)|should_reduce_batch_size", re.IGNORECASE)
_METRICS = ("torchmetrics.", "torcheval.", "ignite.metrics.")

_C: Any = torch._C


class Events:
    """What the run did that its verdict depends on."""

    def __init__(self) -> None:
        self.invented_reads: dict[str, bool] = {}  # each line, and whether it may have decided how the job trains
        self.invented_shape_at: str | None = None
        self.ran_out_at: str | None = None
        self.catches_out_of_memory = False
        self.overflows = ctypes.c_int()  # the library's live count

    def note(self, event: str) -> None:
        """Take note of one of the events of `Values`."""
        blame.note_invention()
        if event == "shape":
            is_trial_run = peak.is_setting_up() and not torch.is_grad_enabled()  # its tensors are gone by the step
            if not (self.invented_shape_at or is_trial_run or _is_for_a_metric()):
                self.invented_shape_at = frames.running_line() or "unknown"
        elif event in ("number", "test"):
            self._note_read(is_test=event == "test")

    def after_operator(self, call: dispatch.Call, result: Any) -> None:
        """Note where the card first ran out of memory."""
        if self.overflows.value and not self.ran_out_at:
            self.ran_out_at = frames.running_line() or "unknown"
            self.catches_out_of_memory = any(_names_out_of_memory(frame.f_code) for frame in frames.running_frames())

    def _note_read(self, is_test: bool) -> None:
        """Many scripts evaluate before they train. A number read without gradients is such a score, for the log."""
        may_decide = peak.is_setting_up() and (is_test or torch.is_grad_enabled()) and not _is_for_a_metric()
        if may_decide and sum(self.invented_reads.values()) < MOST_LINES:
            self.invented_reads[frames.running_line() or "unknown"] = True
        elif len(self.invented_reads) < MOST_LINES:
            self.invented_reads.setdefault(frames.running_line() or "unknown", False)


def _is_for_a_metric() -> bool:
    """What these libraries make of a prediction changes nothing in the step."""
    return any(str(frame.f_globals.get("__name__")).startswith(_METRICS) for frame in frames.running_frames())


def _names_out_of_memory(code: CodeType) -> bool:
    """A function that speaks of the error probably catches it, as batch-size finders do."""
    if frames.is_ours(code.co_filename):
        return False
    words = (*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str)))
    return any(_OUT_OF_MEMORY.search(word) for word in words if len(word) < 100)  # longer ones are documentation


_events = Events()


def is_present() -> bool:
    """Whether this torch runs on the virtual GPU. It does not start CUDA."""
    cuda = torch.version.cuda
    return library.is_loaded() and cuda is not None and int(cuda.split(".")[0]) >= 12


def install() -> None:
    """Give the virtual GPU values from now on."""
    torch.set_num_threads(1)  # values are small, and on a busy machine OpenMP's threads take longer than the work
    library.set_built_for([int(number) for number in re.findall(r"_(\d+)", _C._cuda_getArchFlags() or "")])
    _events.overflows = library.overflows()
    dispatch.substitute(lambda runner: Values(runner, _events.note))
    dispatch.operator_ran.connect(_events.after_operator)
    hooks.step_ends.connect(blame.acquit)
    dispatch.install()


def report() -> DeviceState:
    """Return what only the virtual GPU knows about the run so far."""
    return DeviceState(
        host_bytes=library.untouched_host_bytes(),
        resident_bytes=shadows.INDICES.held + shadows.NUMBERS.held,
        ran_out=bool(library.overflows().value),
        ran_out_at=_events.ran_out_at,
        catches_out_of_memory=_events.catches_out_of_memory,
        invented_reads=tuple(_events.invented_reads),
        early_invented_reads=tuple(line for line, is_early in _events.invented_reads.items() if is_early),
        invented_shape_at=_events.invented_shape_at,
        has_guessed_sizes=library.has_guessed_sizes(),
    )
