"""`--cycle`: ends each loader early, and notices the first evaluation and the first save after a step."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable

import torch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter
from torch.utils.data.dataset import IterableDataset

from .channel import send, settings
from .deaths import CutShort
from .imports import after_import

EVALUATED_BATCHES = 3
MOST_STEPS = 1000  # some scripts never evaluate, or never save

full_length = DataLoader.__len__


class Cycle:
    """How far the script has come through one round of training, evaluation and saving."""

    def __init__(self) -> None:
        self.steps = self.backward_passes = 0
        self._seen: set[str] = set()

    @property
    def is_complete(self) -> bool:
        """Whether there is nothing more to wait for."""
        return self._seen == {"evaluated", "saved"} or self.steps > MOST_STEPS

    def install(self) -> None:
        """Start shortening loaders and listening."""
        self._shorten_loaders()
        module_class: Any = torch.nn.Module
        real_train = module_class.train

        def train(module: Any, mode: bool = True) -> Any:
            if not mode and module.training:
                self._note("evaluated")
            return real_train(module, mode)

        module_class.train = train
        vars(torch)["save"] = vars(torch.serialization)["save"] = self._saving(torch.save)
        after_import("safetensors.torch", self._follow_safetensors)

    def _note(self, event: str) -> None:
        """Before the first step there is no optimizer state, so an evaluation or a save then is not the hard one."""
        if self.steps and event not in self._seen:
            self._seen.add(event)
            send({event: True})

    def _saving(self, save: Callable[..., Any]) -> Callable[..., Any]:
        def save_and_note(*args: Any, **kwargs: Any) -> Any:
            result = save(*args, **kwargs)
            self._note("saved")
            return result

        return save_and_note

    def _follow_safetensors(self, module: Any) -> None:
        module.save_file = self._saving(module.save_file)

    def _shorten_loaders(self) -> None:
        """Its length is cut too, as Lightning and others evaluate when they reach the last batch by number."""
        loader_class: Any = DataLoader
        iterator_class: Any = _BaseDataLoaderIter
        real_iter, real_next = loader_class.__iter__, iterator_class.__next__

        def iterate(loader: Any) -> Any:
            if _is_endless(loader._index_sampler, loader.dataset):
                _shorten_own_length(loader.__class__)
            return real_iter(loader)

        def next_batch(iterator: Any) -> Any:
            if _is_endless(iterator._index_sampler, iterator._dataset):
                if not torch.is_grad_enabled():  # an average of the weights is never switched to evaluation
                    self._note("evaluated")
                return real_next(iterator)
            if iterator._num_yielded == 0:
                iterator.preflight_start = (self.steps, self.backward_passes)
            if self._has_had_enough(iterator._num_yielded, *iterator.preflight_start):
                raise CutShort
            return real_next(iterator)

        loader_class.__iter__, iterator_class.__next__ = iterate, next_batch
        loader_class.__len__ = lambda loader: min(full_length(loader), settings().cycle_batches)

    def _has_had_enough(self, batches: int, steps_at_start: int, backward_passes_at_start: int) -> bool:
        is_at_end = batches >= settings().cycle_batches
        if self.backward_passes > backward_passes_at_start:  # it may accumulate over more batches than we know
            return is_at_end and self.steps > steps_at_start
        if not self.steps:  # it may be building a cache, which has to be whole
            return False
        is_over = is_at_end or (batches >= EVALUATED_BATCHES and not torch.is_grad_enabled())
        if is_over:
            self._note("evaluated")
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
def _shorten_own_length(loader_class: Any) -> None:
    """A loader that keeps its workers by never ending counts out each epoch by a length of its own."""
    own_length = loader_class.__len__
    if own_length is not DataLoader.__len__:
        loader_class.__len__ = lambda loader: min(own_length(loader), settings().cycle_batches)
