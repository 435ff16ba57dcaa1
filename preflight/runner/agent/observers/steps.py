"""Reports what a rank holds at each of its steps."""

from __future__ import annotations

import time
from typing import Any, Callable

import torch

from ...events import RamWithoutTensors, StepEnded, StrategySeen, TrainingBegan
from .. import first_steps, frames, hooks, ranks
from ..channel import send
from ..memory import anonymous_bytes, file_mappings, trimmed_bytes
from ..tensors import is_plain, tensor_bytes, tensors_in, weights_of
from . import inputs
from .gpu import peak
from .unfilled import report_unfilled


def install(moved: dict[int, int] | None, device_state: Callable[[], object] | None) -> None:
    """Watch this process train.

    Where the CPU stands in for a GPU, `moved` has the size of each tensor that was meant for it, by address. On the
    virtual GPU, `device_state` gives the event that tells of it.
    """
    observer = _Steps(moved, device_state)
    if moved is not None:  # only where the CPU runs the step does its first forward pass have to be told from loading
        hooks.early_forward.connect(observer.on_forward)
    hooks.backward_starts.connect(observer.begin)
    hooks.optimizer_ends.connect(observer.on_optimizer)
    hooks.step_ends.connect(observer.on_step)
    ranks.on_flush.append(observer.report_gpu)


class _Steps:
    def __init__(self, moved: dict[int, int] | None, device_state: Callable[[], object] | None) -> None:
        self._moved, self._device_state = moved, device_state
        self._optimizers: set[Any] = set()
        self._models: list[torch.nn.Module] = []
        self._has_begun = False

    def on_forward(self, module: torch.nn.Module, args: object) -> None:
        if not self._has_begun and any(weight.requires_grad for weight in module.parameters()):
            self._models.append(module)
            self.begin()

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            ranks.join_if_alone()
            self.report_gpu()
            send(TrainingBegan(anonymous_bytes(), time.time()))

    def on_optimizer(self, optimizer: Any) -> None:
        self.begin()
        if self._moved is not None:
            self._optimizers.add(optimizer)

    def on_step(self, step: int, optimizer: Any) -> None:
        self.report_gpu()
        send(StepEnded(step, anonymous_bytes()))
        if step in (1, first_steps.count()) and (held := peak.on_first_card()):
            send(held)
        if step == 1:
            send(StrategySeen(_strategy(optimizer)))
        if step in (1, first_steps.count()):
            inputs.report_libraries()
        if step == first_steps.count():
            send(RamWithoutTensors(max(trimmed_bytes() - self._device_bytes(), 0)))
            report_unfilled()

    def report_gpu(self) -> None:
        """Send torch's peaks and the virtual GPU's state, once the script has used the GPU."""
        if peaks := peak.report():
            ranks.join_if_alone()
            send(peaks)
            if self._device_state:
                send(self._device_state())

    def _device_bytes(self) -> int:
        """The anonymous RAM of what a GPU would hold: weights, gradients, optimizer state and DDP's buckets."""
        if self._moved is None:
            return 0
        moved, optimizers = self._moved, self._optimizers
        trained = weights_of(*optimizers)
        held = [
            trained,
            [weight.grad for weight in trained],
            [list(one.state.values()) for one in optimizers],
            [[*one.parameters(), *one.buffers()] for one in self._models],
        ]
        local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors_in(held))
        storages = [tensor.untyped_storage() for tensor in local if is_plain(tensor)]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        files = file_mappings()  # frozen weights may never have left the page cache
        anonymous = sum(size for at, size in {**sizes, **moved}.items() if not any(at in span for span in files))
        if not moved and any(isinstance(one, torch.nn.parallel.DistributedDataParallel) for one in self._models):
            anonymous += tensor_bytes(trained)
        return anonymous


def _strategy(optimizer: Any) -> str:
    """Return the `train.strategy` under which this optimizer is stepping."""
    for frame in frames.running_frames():
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if type(caller).__name__ == "ZeroRedundancyOptimizer":
            return "zero1"
        if hasattr(type(caller), "zero_optimization_stage"):  # DeepSpeed's engine
            stage = int(caller.zero_optimization_stage())  # type: ignore[union-attr]
            return f"zero{stage}" if stage else "ddp"
    marks = ("_local_tensor", "_is_flat_param", "_fsdp_flattened")
    return "fsdp" if any(hasattr(weight, mark) for weight in weights_of(optimizer) for mark in marks) else "ddp"
