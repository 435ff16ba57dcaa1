"""Counts a rank's optimizer steps, reports what it holds at each, and keeps it still after the last."""

from __future__ import annotations

import sys
import time
from collections import Counter
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..virtual.agent.roles import is_compiling
from . import loaders, meeting, ranks, ties
from .channel import local_rank, send, settings
from .cycle import Cycle
from .gpu import RankGpu
from .own_memory import anonymous_bytes, file_mappings, trimmed_bytes
from .tensors import is_plain, tensor_bytes, tensors_in
from .unfilled import report_unfilled


def install(gpu: RankGpu) -> None:
    """Watch this process train."""
    loaders.install()
    _Training(gpu).install()


class _Training:
    def __init__(self, gpu: RankGpu) -> None:
        self._gpu = gpu
        self._cycle = Cycle()
        self._counts: Counter[Any] = Counter()  # by optimizer: a GAN steps two in each training step
        self._models: list[torch.nn.Module] = []
        self._forward_hook: Any = None
        self._has_begun = False

    def install(self) -> None:
        if settings().cycle_batches:
            self._cycle.install()
        # Only where the CPU runs the step does its first forward pass have to be told from loading.
        if self._gpu.stand_in:
            self._forward_hook = torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        real_backward = torch.autograd.backward

        def backward(*args: Any, **kwargs: Any) -> None:
            self._begin()
            self._cycle.backward_passes += 1
            real_backward(*args, **kwargs)

        vars(torch.autograd)["backward"] = backward

        @_disable_dynamo  # or a compiled optimizer would trace it
        def after_step(optimizer: Any, args: object, kwargs: object) -> None:
            self._after_step(optimizer)

        register_optimizer_step_post_hook(after_step)
        ranks.at_end.append(self._report_end)

    def _before_forward(self, module: torch.nn.Module, inputs: object) -> None:
        if is_compiling() or not torch.is_grad_enabled():
            return
        if any(weight.requires_grad for weight in module.parameters()):
            self._models.append(module)
            self._begin()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if self._forward_hook:
            self._forward_hook.remove()
        ranks.join_if_alone()
        send({"training_from": anonymous_bytes(), **self._gpu.report()})

    def _after_step(self, optimizer: Any) -> None:
        self._begin()
        self._counts[optimizer] += 1
        if self._counts[optimizer] <= self._cycle.steps:
            return
        self._cycle.steps = step = self._counts[optimizer]
        send({"step": step, "step_bytes": anonymous_bytes(), **self._gpu.report()})
        if step == 1:
            send({"strategy": _strategy(optimizer), **ties.report()})
        if step == settings().steps:
            send({"without_tensors": max(trimmed_bytes() - self._device_bytes(), 0)})
            report_unfilled()
        if step >= settings().steps and self._has_cycled():
            send({"finished": True, **ties.report()})
            meeting.leave()
            _hold_still()

    def _has_cycled(self) -> bool:
        if not settings().cycle_batches:
            return True
        return meeting.has_left(0) if local_rank() else self._cycle.is_complete

    def _report_end(self) -> None:
        if report := self._gpu.report():
            ranks.join_if_alone()
            send(report)

    def _device_bytes(self) -> int:
        """The anonymous RAM of what a GPU would hold: weights, gradients, optimizer state and DDP's buckets."""
        if not self._gpu.stand_in:
            return 0
        moved, optimizers = self._gpu.stand_in.held, list(self._counts)
        trained = [weight for one in optimizers for group in one.param_groups for weight in group["params"]]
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
    frame: Any = sys._getframe()
    while frame:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if type(caller).__name__ == "ZeroRedundancyOptimizer":
            return "zero1"
        if hasattr(type(caller), "zero_optimization_stage"):  # DeepSpeed's engine
            stage = int(caller.zero_optimization_stage())  # type: ignore[union-attr]
            return f"zero{stage}" if stage else "ddp"
        frame = frame.f_back
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    marks = ("_local_tensor", "_is_flat_param", "_fsdp_flattened")
    return "fsdp" if any(hasattr(weight, mark) for weight in weights for mark in marks) else "ddp"


def _hold_still() -> None:
    """Until we are killed. Unwinding would run the script's `finally` blocks, which may save a checkpoint."""
    while True:
        time.sleep(60)
