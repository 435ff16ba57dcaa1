"""Finds the peak of each phase of training, and what fills it, on a virtual GPU or a real one."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import frames, history, roles
from .counters import Counters
from .parts import Peak, name_blocks

_C: Any = torch._C


class Phases:
    """The highest peak of each phase so far."""

    def __init__(self) -> None:
        self.current = "setup"
        self.peaks: dict[str, Peak] = {}
        self.reserved = self.step_peak = 0
        self.uses_autocast = self.has_stepped = False
        self._counters = Counters()
        self._roles: dict[int, roles.Role] = {}  # as of the last phase's end
        self._lasting: set[tuple[int, int]] | None = None  # the address and size of each block; see `_find_lasting`
        self._graph_nodes = -1  # how many autograd had made when the last step ended
        self._lock = threading.RLock()

    @property
    def is_between_steps(self) -> bool:
        """Whether a step has ended, and autograd has recorded nothing of the next."""
        return bool(self._graph_nodes == _C._autograd._get_sequence_nr())

    @property
    def lasting_bytes(self) -> int:
        """What outlives a step and has no role, such as cuBLAS's workspaces."""
        return sum(size for _, size in self._lasting or ())

    def begin_backward(self, line: str | None) -> None:
        """End the forward pass. A compiled function calls no hook, so all so far may have been taken for setup."""
        if self.current == "setup" and "setup" in self.peaks:
            self.peaks["forward"] = self.peaks.pop("setup")._replace(phase="forward")
        self.switch("forward", "backward", line)

    def end_step(self) -> None:
        """End the optimizer's phase."""
        self.has_stepped = True
        self._graph_nodes = _C._autograd._get_sequence_nr()
        self.switch("optimizer", "forward", frames.running_line())

    def switch(self, ended: str, following: str, line: str | None = None) -> None:
        """Account for all since the last switch as the phase `ended`. `line` stands in if its peak has none."""
        with self._lock:
            self.current = following
            if ended == "forward" and self.is_between_steps:
                ended = "optimizer"
            if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                return
            device, allocated, reserved = self._counters.take()
            self.reserved = max(self.reserved, reserved)
            if ended in ("forward", "backward"):
                self.step_peak = max(self.step_peak, allocated)
            earlier, self._roles = self._roles, roles.current()
            if allocated > (self.peaks[ended].allocated if ended in self.peaks else 0):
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
    roles.install()
    torch.cuda._lazy_call(history.restart)  # type: ignore[no-untyped-call]
    _watch_backward(_phases, _watch_first_forward(_phases))
    _watch_optimizers(_phases)
    _watch_evaluation(_phases)


def _watch_first_forward(phases: Phases) -> Callable[[], None]:
    """Returns the function that stops watching."""

    def before_forward(module: torch.nn.Module, args: Any) -> None:
        if roles.is_compiling() or not torch.is_grad_enabled() or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return
        phases.uses_autocast |= torch.is_autocast_enabled()
        if phases.current == "setup" and _is_on_the_card(module, args):  # some models try themselves on the CPU
            phases.switch("setup", "forward")

    return register_module_forward_pre_hook(before_forward).remove


def _is_on_the_card(module: torch.nn.Module, args: Any) -> bool:
    tensors = (*args, next(module.parameters(), None))
    return any(isinstance(tensor, torch.Tensor) and tensor.is_cuda for tensor in tensors)


def _watch_backward(phases: Phases, stop_watching_forward: Callable[[], None]) -> None:
    real_backward = torch.autograd.backward

    @functools.wraps(real_backward)
    def backward(*args: Any, **kwargs: Any) -> None:
        if roles.is_compiling() or _C._current_graph_task_id() != -1:  # checkpointing runs one inside another
            real_backward(*args, **kwargs)
            return
        stop_watching_forward()
        line = frames.running_line()
        phases.begin_backward(line)
        try:
            real_backward(*args, **kwargs)
        finally:
            phases.switch("backward", "forward", line)

    torch.autograd.backward = backward


def _watch_optimizers(phases: Phases) -> None:
    def before_step(optimizer: Any, *_: object) -> None:
        if not roles.is_compiling():
            roles.remember_optimizer(optimizer)
            if "backward" in phases.peaks and phases.current == "forward":  # unscaling and clipping came in between
                phases.switch("optimizer", "optimizer")

    def after_step(*_: object) -> None:
        if not roles.is_compiling() and phases.current != "backward":
            phases.end_step()

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
    for owner in (torch.optim.Optimizer, torch.nn.Module):
        _watch_zero_grad(phases, owner)


def _watch_zero_grad(phases: Phases, owner: Any) -> None:
    """Or the last step's gradients would count as the next forward pass's peak."""
    real_zero_grad = owner.zero_grad

    @functools.wraps(real_zero_grad)
    def zero_grad(*args: Any, **kwargs: Any) -> None:
        real_zero_grad(*args, **kwargs)
        if not roles.is_compiling() and phases.is_between_steps:
            phases.switch(phases.current, phases.current)

    owner.zero_grad = zero_grad


def _watch_evaluation(phases: Phases) -> None:
    module_class: Any = torch.nn.Module
    real_train = module_class.train

    @functools.wraps(real_train)
    def train(self: torch.nn.Module, mode: bool = True) -> Any:
        if not roles.is_compiling() and phases.has_stepped and self.training != mode and self._modules:
            if phases.current == "forward" and not mode:
                phases.switch("forward", "evaluation")
            elif phases.current == "evaluation" and mode:
                phases.switch("evaluation", "forward")
        return real_train(self, mode)

    module_class.train = train


def is_setting_up() -> bool:
    """Whether the first forward pass that records gradients is still to come."""
    return _phases is None or _phases.current == "setup"


def report() -> dict[str, Any] | None:
    """Return the peaks so far, and at the top level the parts of the highest. None until the GPU has held something.

    `step_peak` is that of the forward and backward passes since the last report.
    """
    if _phases is None:
        return None
    _phases.switch(_phases.current, _phases.current, frames.running_line())
    if not _phases.peaks:
        return None
    peaks = [peak.parts(_phases.lasting_bytes) for peak in _phases.peaks.values()]
    step_peak, _phases.step_peak = _phases.step_peak, 0
    highest = max(peaks, key=lambda peak: peak["allocated"])
    return {**highest, "reserved": _phases.reserved, "peaks": peaks, "step_peak": step_peak, "cudnn": _cudnn_use()}


def _cudnn_use() -> str | None:
    living = roles.modules()
    if any(isinstance(module, torch.nn.RNNBase) for module in living):
        return "recurrent"
    return "convolution" if any(isinstance(module, torch.nn.modules.conv._ConvNd) for module in living) else None
