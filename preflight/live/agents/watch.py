"""Reports what the script does (its loaders, its steps, its GPU peak), and holds it still after the last step."""

from __future__ import annotations

import atexit
import contextlib
import os
import time
from collections import Counter
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import fetch

from .own_memory import anonymous_bytes, file_mappings, object_bytes, trimmed_bytes
from .tensors import is_plain, tensor_bytes, tensors_in

Send = Callable[[Any], None]


def install(steps: int, moved: dict[int, int], send: Send) -> None:
    """`moved` has the size, by address, of all that the CPU holds in a GPU's place."""
    models: list[torch.nn.Module] = []
    watch_first_forward(models, send)
    watch_loaders(send)
    watch_batches(send)
    watch_steps(steps, send, lambda optimizers: device_bytes(models, optimizers, moved))
    atexit.register(lambda: send(gpu_peak()))


def gpu_peak() -> dict[str, int]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return {}
    devices = range(torch.cuda.device_count())
    return {
        "gpu_allocated": max(map(torch.cuda.max_memory_allocated, devices)),
        "gpu_reserved": max(map(torch.cuda.max_memory_reserved, devices)),
    }


def watch_first_forward(models: list[torch.nn.Module], send: Send) -> None:
    def before_forward(module: torch.nn.Module, inputs: object) -> None:
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters()):
            handle.remove()
            models.append(module)
            send({"training_from": anonymous_bytes(), **gpu_peak()})

    handle = torch.nn.modules.module.register_module_forward_pre_hook(before_forward)


def watch_loaders(send: Send) -> None:
    loader_class: Any = DataLoader
    real_iter = loader_class.__iter__

    def iterate(loader: Any) -> Any:
        with contextlib.suppress(Exception):  # a subclass may lack anything, and must still run
            send({"loader": describe(loader)})
        return real_iter(loader)

    loader_class.__iter__ = iterate


def describe(loader: Any) -> dict[str, Any]:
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
            facts.update(samples=len(loader.dataset), epoch_samples=len(loader) * (batch_size or 1))
    return facts


def watch_batches(send: Send) -> None:
    """Forked workers report their first batch, which counts even if /dev/shm then refuses it."""

    def reporting(real_fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def fetch_batch(fetcher: Any, indices: Any) -> Any:
            batch = real_fetch(fetcher, indices)
            if get_worker_info() and os.getpid() not in reporters:
                reporters.add(os.getpid())
                send({"batch_bytes": tensor_bytes(batch)})
            return batch

        return fetch_batch

    reporters: set[int] = set()
    fetchers: list[Any] = [fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher]
    for fetcher in fetchers:
        fetcher.fetch = reporting(fetcher.fetch)


def watch_steps(steps: int, send: Send, tensors_of: Callable[[list[Any]], int]) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    counts: Counter[Any] = Counter()  # a GAN steps two optimizers in each training step

    def after_step(optimizer: Any, args: object, kwargs: object) -> None:
        done = max(counts.values(), default=0)
        counts[optimizer] += 1
        if counts[optimizer] <= done:
            return
        send({"step": done + 1, "step_bytes": anonymous_bytes(), **gpu_peak()})
        if done + 1 == steps:
            send({"finished": True, "without_tensors": max(trimmed_bytes() - tensors_of(list(counts)), 0)})
            hold_still()

    register_optimizer_step_post_hook(after_step)


def hold_still() -> None:
    """Until we are killed. Unwinding would run the script's `finally` blocks, which may save a checkpoint."""
    while True:
        time.sleep(60)


def device_bytes(models: list[Any], optimizers: list[Any], moved: dict[int, int]) -> int:
    """The anonymous RAM of the tensors that a GPU would hold: weights, gradients, optimizer state, DDP's buckets."""
    trained = [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]
    state = [list(optimizer.state.values()) for optimizer in optimizers]
    held = [
        trained,
        [weight.grad for weight in trained],
        state,
        [[*one.parameters(), *one.buffers()] for one in models],
    ]
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors_in(held))
    storages = [tensor.untyped_storage() for tensor in local if is_plain(tensor)]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    files = file_mappings()  # frozen weights may never have left the page cache
    anonymous = sum(size for at, size in {**sizes, **moved}.items() if not any(at in span for span in files))
    has_buckets = not moved and any(isinstance(one, torch.nn.parallel.DistributedDataParallel) for one in models)
    return anonymous + (tensor_bytes(trained) if has_buckets else 0)
