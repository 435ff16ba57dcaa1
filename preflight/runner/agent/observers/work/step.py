"""Records one steady step: its work on the virtual GPU, and its seconds on a real one."""

from __future__ import annotations

import contextlib
import signal
import statistics
import time
from collections import Counter
from typing import Any, Callable

import torch

from ....events import EvaluationRecorded, StepRecorded
from ... import hooks
from ...channel import send, slot
from ...tensors import tensor_bytes, weights_of
from ..gpu import roles
from .kernels import Launch
from .listener import Listener
from .loading import dataset_name
from .tally import Tally

FIRST_STEADY_STEP = 3  # the first makes the optimizer's state, and DDP builds its buckets again in the second
MOST_STEPS = 8  # that are averaged, where batches differ
ALIKE = 1.01  # steps whose allocations are within this factor did the same work
ADAM_PASSES = 7  # it reads weights, gradients and two moments, and writes three of them


def install(last_step: Callable[[], int], is_virtual: bool, report: Callable[[object], None] = send) -> None:
    """Record the steady steps among the first `last_step()`, on the first rank."""

    def steps() -> range:
        if slot():
            return range(0)
        first = max(min(FIRST_STEADY_STEP, last_step()), 2)
        return range(first, min(last_step() + 1, first + MOST_STEPS))

    if is_virtual:
        _Recorder(steps, report).install()
    else:
        _Stopwatch(steps, report).install()


class _Stopwatch:
    def __init__(self, steps: Callable[[], range], report: Callable[[object], None]) -> None:
        self._steps, self._report = steps, report
        self._began = 0.0
        self._seconds: list[float] = []
        self._batches: Counter[str] = Counter()

    def install(self) -> None:
        """It stops before the other observers' work at the end of a step, and starts after it."""
        hooks.step_ends.listeners.insert(0, self._stop)
        hooks.step_ends.connect(self._start)
        hooks.batch_wanted.connect(self._on_batch)

    def _on_batch(self, iterator: Any) -> None:
        if self._began and not _is_exhausted(iterator):
            self._batches[dataset_name(iterator._dataset)] += 1

    def _start(self, step: int, optimizer: Any) -> None:
        if step + 1 in self._steps() and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._began = time.perf_counter()

    def _stop(self, step: int, optimizer: Any) -> None:
        if not self._began:
            return
        torch.cuda.synchronize()
        self._seconds.append(time.perf_counter() - self._began)
        self._began = 0.0
        seconds, batches = statistics.median(self._seconds), _mean(self._batches, len(self._seconds))
        self._report(StepRecorded(None, seconds, max(self._seconds) / min(self._seconds), batches, _handles_signals()))


class _Recorder:
    """One step is enough if those before it were alike; otherwise several are averaged.

    The first batch of an evaluation is recorded apart.
    """

    def __init__(self, steps: Callable[[], range], report: Callable[[object], None]) -> None:
        self._steps, self._report = steps, report
        self._listener = Listener()
        self._step: Tally | None = None  # while a step is being recorded
        self._all = Tally()
        self._sizes: list[float] = []
        self._allocated: list[int] = []  # all that was ever allocated, at each step's end: it costs nothing to follow
        self._batches: Counter[str] = Counter()
        self._has_stepped = self._is_evaluating = self._has_evaluation = False
        self._evaluated_dataset: str | None = None  # while a batch that may be an evaluation's is being recorded
        self._size_before_optimizer = 0.0

    def install(self) -> None:
        self._listener.install()
        hooks.step_ends.listeners.insert(0, self._after_step)  # a later listener may never return
        hooks.step_ends.connect(self._before_step)
        hooks.backward_starts.connect(self._before_backward)
        hooks.backward_ends.connect(self._after_backward)
        hooks.optimizer_starts.connect(self._before_optimizer)
        hooks.optimizer_ends.connect(self._after_optimizer)
        hooks.mode_changes.connect(self._on_mode)
        hooks.batch_wanted.connect(self._on_batch)

    def _before_step(self, step: int, optimizer: Any) -> None:
        if step + 1 >= self._steps().stop or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return
        self._allocated.append(torch.cuda.memory_stats().get("requested_bytes.all.allocated", 0))
        by_step = [after - before for before, after in zip(self._allocated, self._allocated[1:])]
        is_settled = self._sizes and by_step and max(by_step) <= ALIKE * min(by_step)
        if step + 1 in self._steps() and not is_settled:
            self._step = Tally()
            self._listener.turn(True)

    def _after_step(self, step: int, optimizer: Any) -> None:
        self._has_stepped, self._is_evaluating = True, False
        self._keep("optimizer")
        self._listener.turn(False)
        recorded, self._step = self._step, None
        if recorded is None or not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return
        self._all.merge(recorded)
        self._sizes.append(max(recorded.size, 1))
        count, spread = len(self._sizes), max(self._sizes) / min(self._sizes)
        self._report(StepRecorded(self._all.work(count), None, spread, _mean(self._batches, count), _handles_signals()))

    def _keep(self, phase: str) -> None:
        """Count all that was heard since the last call as this phase of the step. So it was no evaluation."""
        if torch._C._current_graph_task_id() != -1:  # an optimizer that steps inside the backward pass
            phase = "backward"
        heard = self._listener.take()
        if self._step is not None:
            self._step.merge(heard, phase)
            if self._evaluated_dataset:
                self._batches[self._evaluated_dataset] += 1
        self._evaluated_dataset = None
        self._listener.turn(self._step is not None)

    def _before_backward(self) -> None:
        self._is_evaluating = False
        self._keep("forward")

    def _after_backward(self) -> None:
        """DDP's all-reduce never reaches the stand-in group."""
        if self._step is None:
            return
        for module in roles.modules():
            if isinstance(module, torch.nn.parallel.DistributedDataParallel) and module.require_forward_param_sync:
                size = tensor_bytes([weight for weight in module.parameters() if weight.requires_grad])
                self._listener.tally.add_collective("all-reduce", module.process_group.size(), size)
        self._keep("backward")

    def _before_optimizer(self, optimizer: Any) -> None:
        self._size_before_optimizer = self._listener.tally.size

    def _after_optimizer(self, optimizer: Any) -> None:
        """DeepSpeed's and Apex's optimizers are extensions, whose kernels are unseen."""
        if self._step is None:
            return
        if self._listener.tally.size == self._size_before_optimizer:
            stepped = [weight for weight in weights_of(optimizer) if weight.grad is not None]
            self._listener.add(Launch("stream", stepped * ADAM_PASSES))
        self._keep("optimizer")

    def _on_mode(self, module: torch.nn.Module, is_training: bool) -> None:
        if self._has_stepped and module._modules:
            if is_training:
                self._end_evaluated_batch()
            self._is_evaluating = not is_training

    def _on_batch(self, iterator: Any) -> None:
        self._end_evaluated_batch()
        if self._step is None and (self._has_evaluation or not self._is_evaluating):
            return
        if _is_exhausted(iterator):
            return
        name = dataset_name(iterator._dataset)
        if not self._is_evaluating:
            self._batches[name] += 1
            return
        self._keep("forward")
        self._evaluated_dataset = name
        self._listener.turn(True)

    def _end_evaluated_batch(self) -> None:
        """A batch that was taken in evaluation mode, and ended with no backward pass, is not the step's."""
        if not self._evaluated_dataset:
            return
        work = self._listener.take().work()
        if not self._has_evaluation and any(kernels.arithmetic for kernels in work.kernels):
            self._has_evaluation = True
            self._report(EvaluationRecorded(work, self._evaluated_dataset))
        self._evaluated_dataset = None
        self._listener.turn(self._step is not None)


def _is_exhausted(iterator: Any) -> bool:
    with contextlib.suppress(Exception):  # its sampler need not have a length
        return bool(iterator._num_yielded == len(iterator._index_sampler))
    return False


def _handles_signals() -> bool:
    return any(callable(signal.getsignal(number)) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))


def _mean(batches: Counter[str], steps: int) -> dict[str, float]:
    return {name: count / steps for name, count in batches.items()}
