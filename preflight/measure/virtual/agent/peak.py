"""Finds the peak of each phase of training, and what fills it, on a virtual GPU or a real one.

torch's peak counters are read and reset wherever a phase ends. The script still sees them as if only it reset them.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from typing import Any, Callable

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import frames, history, roles

_C: Any = torch._C
_COUNTERS = ("allocated_bytes", "reserved_bytes")


class Counters:
    """torch's peak counters, shared between the script and us."""

    def __init__(self) -> None:
        self._read, self._reset = _C._cuda_memoryStats, _C._cuda_resetPeakMemoryStats
        self._ours: Counter[tuple[int, str]] = Counter()  # by device and counter: peaks from before a reset
        self._theirs: Counter[tuple[int, str]] = Counter()
        _C._cuda_memoryStats = self._read_for_script
        _C._cuda_resetPeakMemoryStats = self._reset_for_script
        _C._accelerator_resetPeakStats = self._reset_for_script

    def _keep(self, device: int) -> None:
        stats = self._read(device)
        for counter in _COUNTERS:
            for kept in (self._ours, self._theirs):
                kept[device, counter] = max(kept[device, counter], stats[counter]["all"]["peak"])
        self._reset(device)

    def _read_for_script(self, device: int) -> Any:
        stats = self._read(device)
        for counter in _COUNTERS:
            stats[counter]["all"]["peak"] = max(stats[counter]["all"]["peak"], self._theirs[device, counter])
        return stats

    def _reset_for_script(self, device: int) -> None:
        self._keep(device)
        for counter in _COUNTERS:
            del self._theirs[device, counter]

    def take(self) -> tuple[int, int, int]:
        """Return the fullest card since the last call, with its allocated peak, and the highest reserved peak."""
        devices = range(_C._cuda_getDeviceCount())
        for device in devices:
            self._keep(device)
        peaks, self._ours = self._ours, Counter()
        fullest = max(devices, key=lambda device: peaks[device, "allocated_bytes"])
        return fullest, peaks[fullest, "allocated_bytes"], max(peaks[device, "reserved_bytes"] for device in devices)


class Phases:
    """The highest peak of each phase so far."""

    def __init__(self) -> None:
        self.current = "setup"
        self.peaks: dict[str, dict[str, Any]] = {}
        self.reserved = self.step_peak = 0
        self.uses_autocast = self.has_stepped = False
        self._counters = Counters()
        self._roles: dict[int, roles.Role] = {}  # as of the last phase's end
        self._lasting = 0  # what outlives a step and has no role, such as cuBLAS's workspaces
        self._began_between_steps = True
        self._graph_nodes = -1  # how many autograd had made when the last step ended
        self._lock = threading.RLock()

    @property
    def is_between_steps(self) -> bool:
        """Whether a step has ended, and autograd has recorded nothing of the next."""
        return self._graph_nodes == _C._autograd._get_sequence_nr()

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
            if allocated > self.peaks.get(ended, {}).get("allocated", 0):
                blocks, peak_line = history.at_peak(device)
                parts = self._split(ended, allocated, blocks, earlier)
                self.peaks[ended] = {"phase": ended, "allocated": allocated, "line": peak_line or line, **parts}
            history.restart()
            self._began_between_steps = "evaluation" not in (ended, following)

    def _split(
        self, phase: str, allocated: int, blocks: list[history.Block], earlier: dict[int, roles.Role]
    ) -> dict[str, Any]:
        sizes: Counter[roles.Role] = Counter()
        nameless = []
        for block in blocks:
            role = self._roles.get(block.address) if block.survives else None
            role = role or (earlier.get(block.address) if block.is_old else None)
            if role:
                sizes[role] += block.size
            else:
                nameless.append(block)
        if phase == "forward" and self._began_between_steps:
            self._lasting = sum(one.size for one in nameless if one.is_old and one.survives and not one.is_sharding)
        rest = allocated - sum(sizes.values())
        other = rest if phase in ("setup", "optimizer") else min(rest, self._unbatched(nameless))
        return {
            "weights": [
                {"name": role.model[1], "bytes": size, "trainable": role.is_trainable}
                for role, size in sizes.most_common()
                if role.model
            ],
            "gradients": sizes[roles.Role("gradients")],
            "optimizer": sizes[roles.Role("optimizer")],
            "activations": rest - other,
            "other": other,
        }

    def _unbatched(self, blocks: list[history.Block]) -> int:
        """The bytes among these that would be the same at another batch size."""
        sharding = sum(block.size for block in blocks if block.is_sharding)
        sizes = Counter(block.size for block in blocks if not block.is_sharding)
        copies = sizes & Counter(roles.half_copy_sizes() if self.uses_autocast else ())
        return self._lasting + sharding + sum(copies.elements())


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
        if phases.current == "setup":
            phases.switch("setup", "forward")

    return register_module_forward_pre_hook(before_forward).remove


def _watch_backward(phases: Phases, stop_watching_forward: Callable[[], None]) -> None:
    real_backward = torch.autograd.backward

    @functools.wraps(real_backward)
    def backward(*args: Any, **kwargs: Any) -> None:
        if roles.is_compiling() or _C._current_graph_task_id() != -1:  # checkpointing runs one inside another
            real_backward(*args, **kwargs)
            return
        stop_watching_forward()
        line = frames.running_line()
        phases.switch("forward", "backward", line)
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
    peaks = list(_phases.peaks.values())
    step_peak, _phases.step_peak = _phases.step_peak, 0
    highest = max(peaks, key=lambda peak: peak["allocated"])
    return {**highest, "reserved": _phases.reserved, "peaks": peaks, "step_peak": step_peak, "cudnn": _cudnn_use()}


def _cudnn_use() -> str | None:
    living = roles.modules()
    if any(isinstance(module, torch.nn.RNNBase) for module in living):
        return "recurrent"
    return "convolution" if any(isinstance(module, torch.nn.modules.conv._ConvNd) for module in living) else None
