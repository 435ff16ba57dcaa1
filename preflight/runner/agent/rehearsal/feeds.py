"""Standing between a script and its DataLoaders, so that batches can be skipped without being loaded."""

from __future__ import annotations

import contextlib
import itertools
import pickle
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ....records.observations import DataScan
from ...events import BatchFetched, BatchServed, ScanBegan, ScanEnded
from .. import hooks
from ..channel import send
from ..observers.errors import CutShort
from ..tensors import tensor_bytes
from . import scan
from .counters import Counter


class Data:
    """What is known of one dataset under one way of batching it. It outlasts each epoch's iterator."""

    def __init__(self, length: int | None) -> None:
        self.length = length  # of an epoch, in batches
        self.is_scanned = False
        self.feeds_steps = False
        self.has_shown_its_workers = False  # they have all run beside a model that trains
        self.pending: dict[int, bytes] = {}  # batches that must not be skipped, by their place in the epoch
        self.last: bytes | None = None  # the epoch's last batch, which may be short


class Feed(Counter):
    """One epoch of one loader. A skipped batch only counts; the real ones come next, as far as the epoch goes."""

    is_iterator = True

    def __init__(self, data: Data) -> None:
        self.data, self.value = data, 0
        self.began = (0, 0)  # the step, and the count of backward passes, at its first batch
        self.first_place = 0  # of the latest evaluation that it served
        self._has_skipped = False

    @property
    def room(self) -> int | None:  # type: ignore[override]
        """How many batches may be skipped. A plain step comes before a picked one, which tells their errors apart."""
        places = [place for place in self.data.pending if place >= self.value]
        if self.data.length is not None:
            places.append(self.data.length - 1)
        return max(min(places) - self.data.feeds_steps - self.value, 0) if places else None

    def advance(self, amount: int) -> None:
        self.value += amount
        self._has_skipped = True

    def next_batch(self, iterator: Any, real_next: Callable[[Any], Any]) -> Any:
        """Return the batch at the present place."""
        data, place = self.data, self.value
        if self._has_skipped and data.length is not None and place >= data.length:
            raise CutShort
        is_last = place + 1 == data.length
        pickled = data.pending.pop(place, None)
        if is_last and self._has_skipped:
            pickled = data.last or pickled
        if is_last or pickled:
            send(BatchServed(is_last, data.feeds_steps))
        if pickled:
            self.advance(1)
            return _unpickled(pickled, iterator)
        batch = real_next(iterator)
        self.value += 1
        return batch

    def end_soon(self) -> None:
        """Give an end to a stream that has none in sight, here and in later epochs."""
        self.data.length, self._has_skipped = self.value + 2, True

    def scan(self, iterator: Any) -> None:
        """Find the batches that must not be skipped, once for each dataset."""
        data = self.data
        if data.is_scanned:
            return
        data.is_scanned = True
        send(ScanBegan())
        found = scan.scan(iterator, dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1)
        if found is None:
            send(ScanEnded(DataScan(feeds_steps=data.feeds_steps)))
            return
        data.length = found.length or data.length
        data.last = found.last
        for place in sorted(found.batches):  # one whose place has passed takes the next that is free
            free = next(at for at in itertools.count(max(place, self.value)) if at not in data.pending)
            if data.length is None or free < data.length - 1:
                data.pending[free] = found.batches[place]
        workers = iterator._num_workers
        keepers = workers * getattr(iterator, "_persistent_workers", False) if workers else 1
        send(ScanEnded(found.summary._replace(feeds_steps=data.feeds_steps, keepers=keepers)))


def _unpickled(pickled: bytes, iterator: Any) -> Any:
    batch = pickle.loads(pickled)
    if isinstance(batch, ExceptionWrapper):
        batch.reraise()  # type: ignore[no-untyped-call]
    if isinstance(batch, scan.Unmade):
        batch = scan.make_batch(iterator, batch.parts)
    if iterator._num_workers:
        send(BatchFetched(tensor_bytes(batch)))
    return pin_memory(batch) if iterator._pin_memory and torch.cuda.is_available() else batch  # type: ignore[no-untyped-call]


def _spare_the_workers(iterator: Any, data: Data) -> None:
    """Have one worker serve a later epoch. The others would only make batches that are then skipped."""
    is_being_set_up = type(iterator) is _MultiProcessingDataLoaderIter and not hasattr(iterator, "_workers")
    if not is_being_set_up or isinstance(iterator._dataset, IterableDataset) or iterator._persistent_workers:
        return
    if data.has_shown_its_workers or data.is_scanned:
        iterator._num_workers = 1
    data.has_shown_its_workers = True


def install(is_rehearsing: Callable[[], bool]) -> None:
    """Give each DataLoader's iterator a feed from now on."""
    known: dict[tuple[int, int | None, Any], Data] = {}

    def on_start(iterator: Any) -> None:
        length = None
        with contextlib.suppress(TypeError, NotImplementedError):  # a stream, or a sampler that never ends
            length = len(iterator._index_sampler)
        key = (id(iterator._dataset), length, getattr(iterator._index_sampler, "batch_size", None))
        iterator.preflight_feed = Feed(known.setdefault(key, Data(length)))
        if is_rehearsing():
            _spare_the_workers(iterator, iterator.preflight_feed.data)

    def next_batch(iterator: Any, real_next: Callable[[Any], Any]) -> Any:
        feed = getattr(iterator, "preflight_feed", None)
        return feed.next_batch(iterator, real_next) if feed else real_next(iterator)

    hooks.epoch_starts.connect(on_start)
    hooks.substitute_batches(next_batch)
