"""Process groups of the real size in which no other rank is waited for. They work on any device.

Collectives return at once, as if every rank held this rank's values.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any, Callable

import torch
import torch.distributed as dist

DEFAULT_TIMEOUTS = {"nccl": 600.0, "gloo": 1800.0}  # torch's, in seconds

_timeouts: dict[Any, float] = {}  # by group; None is the default one


def install(on_init: Callable[[str, int, int], None]) -> None:
    """Make each process group a fake one. `on_init` hears the backend, world size and rank that were asked for."""
    _fake_groups(on_init)
    _flatten_gathers()


def timeout_of(group: Any) -> float:
    """Return the seconds for which the real group would wait for a rank."""
    return _timeouts.get(group) or _timeouts.get(None, DEFAULT_TIMEOUTS["gloo"])


def replace_everywhere(original: Any, replacement: Any) -> None:
    """Replace a function in each of torch's modules that has imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch.distributed", "torch.multiprocessing")):
            for attribute in [key for key, value in vars(module).items() if value is original]:
                setattr(module, attribute, replacement)


def _fake_groups(on_init: Callable[[str, int, int], None]) -> None:
    real_init, real_new_group = dist.init_process_group, dist.new_group
    backends: dict[Any, str] = {}  # as asked for, by group; None is the default one

    @functools.wraps(real_init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        asked = inspect.signature(real_init).bind(*args, **kwargs).arguments
        size, rank = _number(asked, "world_size", 1), _number(asked, "rank", 0)
        backends[None] = str(asked.get("backend") or ("nccl" if torch.cuda.is_available() else "gloo")).lower()
        backend = "nccl" if "nccl" in backends[None] else "gloo"
        _timeouts[None] = asked["timeout"].total_seconds() if asked.get("timeout") else DEFAULT_TIMEOUTS[backend]
        on_init(backend, size, rank)
        real_init("fake", store=FakeStore(), rank=rank, world_size=size)

    @functools.wraps(real_new_group)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        asked = inspect.signature(real_new_group).bind(*args, **kwargs).arguments
        group = real_new_group(asked.get("ranks"))  # with the default group's backend
        if asked.get("backend") not in (None, "fake"):
            backends[group] = str(asked["backend"]).lower()
        default = max(_timeouts[None], DEFAULT_TIMEOUTS["gloo"])
        _timeouts[group] = asked["timeout"].total_seconds() if asked.get("timeout") else default
        return group

    def get_backend(group: Any = None) -> str:
        dist.get_world_size(group)  # raises, as the real one does, if there is no group yet
        return backends.get(group, backends[None])

    replace_everywhere(real_init, init_process_group)
    replace_everywhere(real_new_group, new_group)
    replace_everywhere(dist.monitored_barrier, lambda group=None, *args, **kwargs: dist.barrier(group))
    vars(dist)["get_backend"] = get_backend  # torch's own modules must still see that it is fake


def _number(asked: Any, name: str, default: int) -> int:
    given = asked.get(name)
    return int(os.environ.get(name.upper(), default) if given is None or given < 0 else given)


def _flatten_gathers() -> None:
    group_class: Any = dist.ProcessGroup

    def flattening(gather: Any) -> Any:
        """NCCL minds only the sizes, but the fake group splits the output along its first dimension."""

        def gather_flat(self: Any, output: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
            if output.dim() != 1 or output.requires_grad:
                output = output.detach().view(-1)
            if own.dim() != 1 or own.requires_grad:
                own = own.detach().reshape(-1)
            return gather(self, output, own, *args, **kwargs)

        return gather_flat

    group_class.monitored_barrier = lambda self, *args, **kwargs: None
    for name in ("_allgather_base", "all_gather_single"):
        if hasattr(group_class, name):
            setattr(group_class, name, flattening(getattr(group_class, name)))


def quiet_ddp(on_collective: Callable[[Any, str], object]) -> None:
    """Have DDP's own collectives, which pass no Python method, only tell `on_collective` their group and kind.

    Its reducer asserts on the fake group's empty answer, unless a hook takes the all-reduce's place.
    """
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    real_init, register, sync_buffers = ddp.__init__, ddp.register_comm_hook, ddp._sync_buffers

    def keep_gradients(group: Any, bucket: Any) -> Any:
        if bucket.is_last():
            on_collective(group, "DDP's all-reduce of gradients")
        future: Any = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    keep_gradients.__annotations__ = {}  # DDP refuses any but its own

    @functools.wraps(real_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real_init(self, *args, **kwargs)
        register(self, self.process_group, keep_gradients)

    def broadcast_buffers(self: Any) -> None:
        on_collective(self.process_group, "DDP's broadcast of buffers")
        sync_buffers(self)

    ddp.__init__, ddp._sync_buffers = init, broadcast_buffers
    ddp.register_comm_hook = ddp._register_builtin_comm_hook = lambda *args, **kwargs: None  # only one is allowed
