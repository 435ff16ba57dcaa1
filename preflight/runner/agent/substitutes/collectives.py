"""Process groups of the real size, in which the watched ranks meet and hear each other's small broadcasts."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...events import GroupCreated
from .. import barrier, ranks
from ..channel import in_folder, local_rank, send, settings
from ..memory import anonymous_bytes
from . import groups, library
from .values import shadows

MOST_SENT_BYTES = 64 * 2**20  # of integers, which is what objects, sizes and token ids travel as
MOST_SENT_FLOATS = 1024

# Those that scripts wait at. The large gathers and scatters of sharded training would only cost time.
_WAITING = ("barrier", "monitored_barrier", "allreduce", "reduce", "allgather", "gather")


def install() -> None:
    """Stand in for process groups from now on."""
    if not dist.is_available():
        return
    forked_with = [0]
    os.register_at_fork(after_in_child=lambda: forked_with.append(anonymous_bytes()))

    def on_init(backend: str, world_size: int, rank: int) -> None:
        if local_rank() is None:  # the script started its ranks by hand
            ranks.join(rank, forked_with[-1])
        send(GroupCreated(backend, world_size))
        if world_size > 1 and os.environ.get("LOCAL_WORLD_SIZE") != "1":
            barrier.wait_for_arrivals()
            barrier.wait()

    groups.install(on_init)
    group_class: Any = dist.ProcessGroup
    for name in _WAITING:
        setattr(group_class, name, _waiting(getattr(group_class, name)))
    group_class.broadcast = _broadcasting(group_class.broadcast)
    group_class.scatter = _scattering(group_class.scatter)


def _holds_watched_ranks(group: Any) -> bool:
    watched = settings().watched_ranks
    if watched == 1 or group.size() < watched or group.rank() != local_rank():
        return False
    try:
        members = dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # torch does not know it: a library made it for itself
        return False
    return members[watched - 1] - members[0] == watched - 1


def _waiting(collective: Callable[..., Any]) -> Callable[..., Any]:
    def wait(group: Any, *args: Any, **kwargs: Any) -> Any:
        if _holds_watched_ranks(group):
            barrier.wait()
        return collective(group, *args, **kwargs)

    return wait


def _broadcasting(collective: Callable[..., Any]) -> Callable[..., Any]:
    def broadcast(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = collective(group, *args, **kwargs)
        if len(args) == 2 and isinstance(args[0], list) and _holds_watched_ranks(group):
            (tensor, *_), options = args
            _hand_over(tensor if options.rootRank == group.rank() else None, tensor)
        return work

    return broadcast


def _scattering(collective: Callable[..., Any]) -> Callable[..., Any]:
    def scatter(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = collective(group, *args, **kwargs)
        if len(args) == 3 and isinstance(args[0], list) and _holds_watched_ranks(group):
            (output, *_), inputs, _ = args
            _hand_over(inputs[0][1 - group.rank()] if inputs else None, output)
        return work

    return scatter


def _hand_over(sent: Any, received: Any) -> None:
    """Meet, and pass one tensor through a file: `sent` from the rank that has one, into the other's `received`."""
    path = in_folder(f"sent-{barrier.next_number()}")
    if sent is not None and _is_small(sent) and not _is_unknown(sent):
        values = sent.detach().cpu().contiguous()
        with open(path, "wb") as file:
            file.write(ctypes.string_at(values.data_ptr(), values.nbytes))
    barrier.wait()
    if sent is None and _is_small(received):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            data = bytearray(file.read())
            os.unlink(path)
            if len(data) == received.nbytes:
                received.data.copy_(torch.frombuffer(data, dtype=received.dtype).view(received.shape))


def _is_unknown(tensor: Any) -> bool:
    """DeepSpeed broadcasts its weights as bytes. Copying them out of the virtual GPU would only take RAM."""
    return bool(tensor.is_cuda and library.is_loaded() and not shadows.is_true(tensor))


def _is_small(tensor: Any) -> bool:
    """Floats on a virtual GPU have no values worth sending."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return False
    if tensor.is_floating_point():
        return tensor.is_cpu and tensor.numel() <= MOST_SENT_FLOATS
    return tensor.nbytes <= MOST_SENT_BYTES
