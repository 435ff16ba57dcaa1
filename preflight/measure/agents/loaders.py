"""Reports each DataLoader's settings, and the size of a batch."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import ranks
from .channel import send
from .cycle import full_length
from .own_memory import object_bytes
from .tensors import tensor_bytes


def install() -> None:
    """Watch every loader from now on."""
    loader_class: Any = DataLoader
    iterator_class: Any = _BaseDataLoaderIter
    real_iter, real_next = loader_class.__iter__, iterator_class.__next__
    announced = None

    def iterate(loader: Any) -> Any:
        ranks.join_if_alone()
        facts = None
        with contextlib.suppress(Exception):  # a subclass may lack anything, and must still run
            facts = _describe(loader)
        announce(facts)
        iterator = real_iter(loader)
        if isinstance(iterator, _BaseDataLoaderIter):
            vars(iterator)["preflight_loader"] = facts
        return iterator

    def next_batch(iterator: Any) -> Any:
        """Some scripts start all of their loaders at once, so the last to start need not feed the step."""
        announce(getattr(iterator, "preflight_loader", None))
        return real_next(iterator)

    def announce(facts: dict[str, Any] | None) -> None:
        nonlocal announced
        if facts and facts is not announced:
            announced = facts
            send({"loader": facts})

    loader_class.__iter__ = iterate
    iterator_class.__next__ = next_batch
    fetchers: list[Any] = [fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher]
    for fetcher in fetchers:
        fetcher.fetch = _reporting(fetcher.fetch)


def _describe(loader: Any) -> dict[str, Any]:
    context = loader.multiprocessing_context or torch.multiprocessing
    start_method = context.get_start_method(allow_none=True) or torch.multiprocessing.get_all_start_methods()[0]
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    facts = {
        "batch_size": batch_size,
        "num_workers": loader.num_workers,
        "prefetch_factor": loader.prefetch_factor,
        "pin_memory": bool(loader.pin_memory),
        "persistent_workers": bool(loader.persistent_workers),
        "start_method": start_method,
    }
    if loader.num_workers and start_method == "fork":
        facts["object_bytes"] = object_bytes(loader.dataset)
        with contextlib.suppress(TypeError):  # it has no length
            facts.update(samples=len(loader.dataset), epoch_samples=full_length(loader) * (batch_size or 1))
    return facts


def _reporting(real_fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Each worker reports its first batch, which counts even if /dev/shm then refuses it."""
    reporters: set[int] = set()

    def fetch_batch(fetcher: Any, indices: Any) -> Any:
        batch = real_fetch(fetcher, indices)
        if get_worker_info() and os.getpid() not in reporters:
            reporters.add(os.getpid())
            send({"batch_bytes": tensor_bytes(batch)})
        return batch

    return fetch_batch
