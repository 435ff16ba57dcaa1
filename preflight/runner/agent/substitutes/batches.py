"""Ends the run after its steps. Under `--cycle` it ends each loader early, and waits for an evaluation and a save."""

from __future__ import annotations

import time
from functools import lru_cache
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...events import Evaluated, Finished, Saved
from .. import barrier, hooks
from ..channel import local_rank, send, settings
from ..observers.errors import CutShort

EVALUATED_BATCHES = 3
MOST_STEPS = 1000  # some scripts never evaluate, or never save


def install() -> None:
    """Decide from now on how far this process runs."""
    cycle = _Cycle()
    hooks.step_ends.connect(cycle.on_step)
    if settings().cycle_batches:
        hooks.backward_starts.connect(cycle.on_backward)
        hooks.mode_changes.connect(cycle.on_mode)
        hooks.saved.connect(lambda: cycle.note(Saved))
        hooks.loader_starts.connect(lambda iterator, loader: _shorten_length(loader.__class__))
        hooks.batch_wanted.connect(cycle.before_batch)
        _shorten_length(DataLoader)


class _Cycle:
    """How far the script has come through one round of training, evaluation and saving."""

    def __init__(self) -> None:
        self._steps = self._backward_passes = 0
        self._noted: set[type] = set()

    def on_step(self, step: int, optimizer: Any) -> None:
        self._steps = step
        if step >= settings().steps and self._is_complete():
            send(Finished())
            barrier.leave()
            while True:  # until we are killed: unwinding would run `finally` blocks, which may save a checkpoint
                time.sleep(60)

    def _is_complete(self) -> bool:
        if not settings().cycle_batches:
            return True
        if local_rank():
            return barrier.has_left(0)
        return self._noted == {Evaluated, Saved} or self._steps > MOST_STEPS

    def on_backward(self) -> None:
        self._backward_passes += 1

    def on_mode(self, module: torch.nn.Module, is_training: bool) -> None:
        if not is_training:
            self.note(Evaluated)

    def note(self, event: type) -> None:
        """Before the first step there is no optimizer state, so an evaluation or a save then is not the hard one."""
        if self._steps and event not in self._noted:
            self._noted.add(event)
            send(event())

    def before_batch(self, iterator: Any) -> None:
        if _is_endless(iterator._index_sampler, iterator._dataset):
            if not torch.is_grad_enabled():  # an average of the weights is never switched to evaluation
                self.note(Evaluated)
            return
        if iterator._num_yielded == 0:
            iterator.preflight_start = (self._steps, self._backward_passes)
        if self._has_had_enough(iterator._num_yielded, *iterator.preflight_start):
            raise CutShort

    def _has_had_enough(self, batches: int, steps_at_start: int, backward_passes_at_start: int) -> bool:
        is_at_end = batches >= settings().cycle_batches
        if self._backward_passes > backward_passes_at_start:  # it may accumulate over more batches than we know
            return is_at_end and self._steps > steps_at_start
        if not self._steps:  # it may be building a cache, which has to be whole
            return False
        is_over = is_at_end or (batches >= EVALUATED_BATCHES and not torch.is_grad_enabled())
        if is_over:
            self.note(Evaluated)
        return is_over


def _is_endless(sampler: Any, dataset: Any) -> bool:
    """A sampler without a length repeats for ever, and whoever reads from it is not ready for an end."""
    if isinstance(dataset, IterableDataset):
        return False
    try:
        len(sampler)
    except (TypeError, NotImplementedError):
        return True
    return False


@lru_cache(maxsize=None)
def _shorten_length(loader_class: Any) -> None:
    """Lightning, and a loader that keeps its workers by never ending, count out each epoch by its length."""
    full_length = loader_class.__len__
    loader_class.__len__ = lambda loader: min(full_length(loader), settings().cycle_batches)
