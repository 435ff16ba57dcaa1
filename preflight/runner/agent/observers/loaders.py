"""Reports each DataLoader's settings, and the size of a batch."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
from torch.utils.data import get_worker_info

from ...events import BatchFetched, LoaderUsed
from .. import hooks, ranks
from ..channel import send
from ..memory import object_bytes
from ..tensors import tensor_bytes


def install() -> None:
    """Watch every loader from now on."""
    announced = None
    reporting_workers: set[int] = set()

    def on_start(iterator: Any, loader: Any) -> None:
        ranks.join_if_alone()
        with contextlib.suppress(Exception):  # a subclass may lack anything, and must still run
            iterator.preflight_loader = _describe(loader)
        announce(iterator)

    def announce(iterator: Any) -> None:
        """Some scripts start all of their loaders at once, so the last to start need not feed the step."""
        nonlocal announced
        loader = getattr(iterator, "preflight_loader", None)
        if loader and loader is not announced:
            announced = loader
            send(loader)

    def on_fetched(batch: Any) -> None:
        """Each worker reports its first batch, which counts even if /dev/shm then refuses it."""
        if get_worker_info() and os.getpid() not in reporting_workers:
            reporting_workers.add(os.getpid())
            send(BatchFetched(tensor_bytes(batch)))

    hooks.loader_starts.connect(on_start)
    hooks.batch_wanted.connect(announce)
    hooks.batch_fetched.connect(on_fetched)


def _describe(loader: Any) -> LoaderUsed:
    context = loader.multiprocessing_context or torch.multiprocessing
    start_method = context.get_start_method(allow_none=True) or torch.multiprocessing.get_all_start_methods()[0]
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    used = LoaderUsed(
        batch_size=batch_size,
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        pin_memory=bool(loader.pin_memory),
        persistent_workers=bool(loader.persistent_workers),
        start_method=start_method,
    )
    if loader.num_workers and start_method == "fork":
        used = used._replace(object_bytes=object_bytes(loader.dataset))
        with contextlib.suppress(TypeError):  # it has no length
            epoch_samples = len(loader._index_sampler) * (batch_size or 1)
            used = used._replace(samples=len(loader.dataset), epoch_samples=epoch_samples)
    return used
