"""Finds the peak of each phase of training, and what fills it, on a virtual GPU or a real one."""

from __future__ import annotations

import os
import threading
from typing import Any

import torch

from ....events import FirstCardHeld, GpuPeaks
from ... import frames, hooks
from . import history, roles
from .counters import Counters
from .parts import Peak, name_blocks

STEADY_SWITCHES = 6  # about one step

_C: Any = torch._C


class Phases:
    """The highest peak of each phase so far."""

    def __init__(self) -> None:
        self.current = "setup"
        self.peaks: dict[str, Peak] = {}
        self.reserved = self.step_peak = self.recent_peak = 0
        self.uses_autocast = self.has_stepped = False
        self._counters = Counters()
        self._roles: dict[int, roles.Role] = {}  # as of the last phase's end
        self._lasting: set[tuple[int, int]] | None = None  # the address and size of each block; see `_find_lasting`
        self._graph_nodes = -1  # how many autograd had made when the last step ended
        self._since_highest = 0  # switches since the last new peak
        self._lock = threading.RLock()

    @property
    def is_between_steps(self) -> bool:
        """Whether a step has ended, and autograd has recorded nothing of the next."""
        return bool(self._graph_nodes == _C._autograd._get_sequence_nr())

    @property
    def lasting_bytes(self) -> int:
        """What outlives a step and has no role, such as cuBLAS's workspaces."""
        return sum(size for _, size in self._lasting or ())

    def on_forward(self, module: torch.nn.Module, args: Any) -> None:
        """End the set-up at the first call of a model on the card. Some models try themselves on the CPU before."""
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return
        self.uses_autocast |= torch.is_autocast_enabled()
        tensors = (*args, next(module.parameters(), None))
        if self.current == "setup" and any(isinstance(one, torch.Tensor) and one.is_cuda for one in tensors):
            self.switch("setup", "forward")

    def before_backward(self) -> None:
        """End the forward pass. A compiled function calls no hook, so all so far may have been taken for setup."""
        if self.current == "setup" and "setup" in self.peaks:
            self.peaks["forward"] = self.peaks.pop("setup")._replace(phase="forward")
        self.switch("forward", "backward", frames.running_line())

    def after_backward(self) -> None:
        """End the backward pass."""
        self.switch("backward", "forward", frames.running_line())

    def before_optimizer(self, optimizer: Any) -> None:
        """Count unscaling and clipping, which came since the backward pass, with the optimizer."""
        roles.remember_optimizer(optimizer)
        if "backward" in self.peaks and self.current == "forward":
            self.switch("optimizer", "optimizer")

    def after_optimizer(self, optimizer: Any) -> None:
        """End the optimizer's phase, unless it ran inside the backward pass."""
        if self.current != "backward":
            self.has_stepped = True
            self._graph_nodes = _C._autograd._get_sequence_nr()
            self.switch("optimizer", "forward", frames.running_line())

    def after_zero_grad(self) -> None:
        """Keep the last step's gradients from counting as the next forward pass's peak."""
        if self.is_between_steps:
            self.switch(self.current, self.current)

    def on_mode(self, module: torch.nn.Module, is_training: bool) -> None:
        """Begin or end an evaluation."""
        if not self.has_stepped or not module._modules:
            return
        if self.current == "forward" and not is_training:
            self.switch("forward", "evaluation")
        elif self.current == "evaluation" and is_training:
            self.switch("evaluation", "forward")

    def switch(self, ended: str, following: str, line: str | None = None) -> None:
        """Account for all since the last switch as the phase `ended`. `line` stands in if its peak has none."""
        with self._lock:
            self.current = following
            if ended == "forward" and self.is_between_steps:
                ended = "optimizer"
            if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                return
            device, allocated, reserved = self._counters.take()
            self.reserved, self.recent_peak = max(self.reserved, reserved), max(self.recent_peak, allocated)
            if ended in ("forward", "backward"):
                self.step_peak = max(self.step_peak, allocated)
            is_highest = allocated > (self.peaks[ended].allocated if ended in self.peaks else 0)
            # Finding every role takes as long as a small step's operators.
            is_steady = self.has_stepped and not is_highest and self._since_highest >= STEADY_SWITCHES
            self._since_highest = 0 if is_highest else self._since_highest + 1
            earlier, self._roles = self._roles, roles.gradients() if is_steady else roles.current()
            if is_highest:
                blocks, peak_line = history.at_peak(device, line if ended == "backward" else None)
                named, nameless = name_blocks(blocks, earlier, self._roles)
                self.peaks[ended] = Peak.of(ended, allocated, peak_line or line, named, nameless, self.uses_autocast)
                self._find_lasting(ended, nameless)
            history.restart()

    def _find_lasting(self, phase: str, nameless: list[history.Block]) -> None:
        """Start from what the first backward pass leaves, and keep the blocks that live through each later phase."""
        surviving = [block for block in nameless if block.survives and not block.is_sharding]
        if self._lasting is not None:
            self._lasting &= {(block.address, block.size) for block in surviving if block.is_old}
        elif phase == "backward":
            self._lasting = {(block.address, block.size) for block in surviving}


_phases: Phases | None = None


def install() -> None:
    """Watch this process's phases from now on. It does not start CUDA."""
    global _phases
    if not hasattr(_C, "_cuda_memoryStats"):
        return
    _phases = Phases()
    torch.cuda._lazy_call(history.restart)  # type: ignore[no-untyped-call]
    hooks.module_made.connect(roles.remember_module)
    hooks.early_forward.connect(_phases.on_forward)
    hooks.backward_starts.connect(_phases.before_backward)
    hooks.backward_ends.connect(_phases.after_backward)
    hooks.optimizer_starts.connect(_phases.before_optimizer)
    hooks.optimizer_ends.connect(_phases.after_optimizer)
    hooks.gradients_cleared.connect(_phases.after_zero_grad)
    hooks.mode_changes.connect(_phases.on_mode)


def is_setting_up() -> bool:
    """Whether the first forward pass that records gradients is still to come."""
    return _phases is None or _phases.current == "setup"


def report() -> GpuPeaks | None:
    """Return the peaks so far, or None until the GPU has held something."""
    if _phases is None:
        return None
    _phases.switch(_phases.current, _phases.current, frames.running_line())
    if not _phases.peaks:
        return None
    peaks = tuple(peak.parts(_phases.lasting_bytes) for peak in _phases.peaks.values())
    step_peak, _phases.step_peak = _phases.step_peak, 0
    return GpuPeaks(peaks, _phases.reserved, step_peak, _cudnn_use())


def take_recent() -> int:
    """Return the allocated peak since the last call."""
    if _phases is None:
        return 0
    _phases.switch(_phases.current, _phases.current, frames.running_line())
    recent, _phases.recent_peak = _phases.recent_peak, 0
    return recent


def on_first_card() -> FirstCardHeld | None:
    """Return what this process keeps on the first of several cards."""
    if _phases is None or not torch.cuda.is_initialized() or _C._cuda_getDeviceCount() < 2:  # type: ignore[no-untyped-call]
        return None
    return FirstCardHeld(torch.cuda.memory_reserved(0), os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0])


def _cudnn_use() -> str | None:
    living = roles.modules()
    if any(isinstance(module, torch.nn.RNNBase) for module in living):
        return "recurrent"
    return "convolution" if any(isinstance(module, torch.nn.modules.conv._ConvNd) for module in living) else None
