"""A world of the real size in which only this rank exists: collectives return at once and move nothing."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any, Callable

import torch
import torch.distributed as dist

OWN_RANKS = "preflight measure cannot follow ranks that the script forks itself; start them with torchrun or mp.spawn"


def install(send: Callable[[Any], None]) -> None:
    spawn_in_place(send)
    if dist.is_available():
        fake_groups(send)
        quiet_ddp()


def replace_everywhere(original: Any, replacement: Any) -> None:
    """torch's modules import each other's functions by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("torch.distributed", "torch.multiprocessing")):
            for attribute in [key for key, value in vars(module).items() if value is original]:
                setattr(module, attribute, replacement)


def spawn_in_place(send: Callable[[Any], None]) -> None:
    start_processes: Any = torch.multiprocessing.start_processes

    def run_first_rank(*args: Any, **kwargs: Any) -> None:
        asked = inspect.signature(start_processes).bind(*args, **kwargs)
        asked.apply_defaults()
        send({"spawned": max(asked.arguments["nprocs"], 1), "start_method": asked.arguments["start_method"]})
        asked.arguments["fn"](0, *asked.arguments["args"])

    replace_everywhere(start_processes, run_first_rank)


def fake_groups(send: Callable[[Any], None]) -> None:
    real_init, real_new_group = dist.init_process_group, dist.new_group
    rank_pid = os.getpid()

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        if os.getpid() != rank_pid:
            raise RuntimeError(OWN_RANKS)
        asked = inspect.signature(real_init).bind(*args, **kwargs).arguments
        size = asked.get("world_size", -1)
        size = size if size > 0 else int(os.environ.get("WORLD_SIZE", 1))
        backend = str(asked.get("backend") or ("nccl" if torch.cuda.is_available() else "gloo")).lower()
        send({"backend": "nccl" if "nccl" in backend else "gloo", "world_size": size})
        real_init("fake", store=FakeStore(), rank=0, world_size=size)
        vars(dist)["get_backend"] = lambda group=None: backend

    def new_group(ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real_new_group(ranks)  # with the default group's backend

    replace_everywhere(real_init, init_process_group)
    replace_everywhere(real_new_group, new_group)
    replace_everywhere(dist.monitored_barrier, lambda *args, **kwargs: None)


def quiet_ddp() -> None:
    """DDP's reducer asserts on the fake group's empty answer, unless a hook takes the all-reduce's place."""
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    real_init, register = ddp.__init__, ddp.register_comm_hook

    def keep_gradients(state: Any, bucket: Any) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    keep_gradients.__annotations__ = {}  # DDP refuses any but its own

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real_init(self, *args, **kwargs)
        register(self, None, keep_gradients)

    ddp.__init__ = init
    ddp.register_comm_hook = ddp._register_builtin_comm_hook = lambda *args, **kwargs: None  # only one is allowed
