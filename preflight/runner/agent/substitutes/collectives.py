"""Process groups of the real size, in which the watched ranks meet and hear each other's small values."""

from __future__ import annotations

import contextlib
import ctypes
import os
from functools import lru_cache
from itertools import islice
from typing import Any, Callable

import torch
import torch.distributed as dist

from ...events import GroupCreated
from .. import barrier, frames, ranks
from ..channel import in_folder, local_rank, send, settings, slot
from ..imports import after_import
from ..memory import anonymous_bytes
from ..observers import journal
from ..tensors import tensors_in
from . import groups, library
from .values import shadows

MOST_SENT_BYTES = 64 * 2**20  # of integers, which is what objects, sizes and token ids travel as
MOST_SENT_FLOATS = 1024
MOST_CALLERS = 5  # from a group's method, through torch's wrappers, to what asked for it
MOST_REDUCED_ELEMENTS = 1024  # counts and metrics are reduced; gradients need not be

# The methods of a group, by the name that a report gives them.
_WAITED_AT = {"barrier": "barrier", "reduce": "reduce", "gather": "gather"}
_PASSED = {  # the large ones of sharded training, at which a wait would only cost time
    "_reduce_scatter_base": "reduce_scatter",
    "reduce_scatter_single": "reduce_scatter",
    "reduce_scatter": "reduce_scatter",
    "alltoall_base": "all_to_all",
    "alltoall": "all_to_all",
}
_PICKLING = {"pickle", "_object_to_tensor", "uint8", "ByteTensor"}
_GATHERS = ("allgather", "_allgather_base", "all_gather_single")


def install() -> None:
    """Stand in for process groups from now on."""
    if not dist.is_available():
        return
    forked_with = [0]
    os.register_at_fork(after_in_child=lambda: forked_with.append(anonymous_bytes()))

    def on_init(backend: str, world_size: int, rank: int) -> None:
        if local_rank() is None:  # the script started its ranks by hand
            ranks.join(rank, world_size // settings().nnodes, forked_with[-1])
        send(GroupCreated(backend, world_size, groups.timeout_of(None)))
        barrier.publish(rank)
        if world_size > 1 and os.environ.get("LOCAL_WORLD_SIZE") != "1":
            barrier.wait_for_arrivals()
            barrier.wait()
            if not barrier.has_partner():  # one that comes late would seem to be alone in its collectives
                journal.note(journal.STOP)

    groups.install(on_init)
    groups.quiet_ddp(_enter)
    after_import("torch.distributed.algorithms.join", lambda module: journal.suspend_inside(module.Join))
    for name, kind in {**_WAITED_AT, **_PASSED}.items():
        _wrap(name, _noting, kind, name in _WAITED_AT)
    for name in _GATHERS:
        _wrap(name, _gathering)
    _wrap("allreduce", _reducing)
    _wrap("broadcast", _broadcasting)
    _wrap("scatter", _scattering)


def _wrap(name: str, wrapper: Callable[..., Any], *options: object) -> None:
    if hasattr(dist.ProcessGroup, name):
        setattr(dist.ProcessGroup, name, wrapper(getattr(dist.ProcessGroup, name), *options))


@lru_cache(maxsize=None)
def _places(group: Any) -> tuple[int, ...] | None:
    """Return the places of both watched ranks in a group, or None unless it holds both."""
    try:
        members = dist.get_process_group_ranks(group)
        places = tuple(map(members.index, barrier.global_ranks()))
    except (KeyError, ValueError):  # one is missing, or a library made the group for itself
        return None
    return places if len(set(places)) == 2 else None


def _enter(group: Any, kind: str) -> bool:
    """Take note of a collective, and say whether the other watched rank is to enter it too."""
    if frames.is_compiling() or journal.is_suspended() or not _places(group):
        return False
    journal.note(kind, group.group_name)
    return True


def _meet(group: Any) -> None:
    with journal.timed(groups.timeout_of(group)):
        barrier.wait()


def _noting(collective: Callable[..., Any], kind: str, waits: bool) -> Callable[..., Any]:
    def note(group: Any, *args: Any, **kwargs: Any) -> Any:
        if _enter(group, kind) and waits:
            _meet(group)
        return collective(group, *args, **kwargs)

    return note


def _reducing(collective: Callable[..., Any]) -> Callable[..., Any]:
    """The ranks that are not running are taken to hold the second one's values."""
    operation = dist.ReduceOp

    def allreduce(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        options = next(iter((*args, *kwargs.values())), operation.SUM)
        wanted, (own, *_) = getattr(options, "reduceOp", options), tensors_in(tensors)
        wanted = getattr(wanted, "op", wanted)  # a ReduceOp equals its kind only from the left, which `in` is not
        is_small = own.numel() <= MOST_REDUCED_ELEMENTS
        theirs = None
        if _enter(group, "all_reduce" if own.numel() > 1 else "all_reduce of one number"):
            theirs = _exchange(group, "all_reduce", own if is_small else None, own)
        if theirs is not None and wanted in (operation.MAX, operation.MIN):
            own.data.copy_(
                torch.maximum(own.data, theirs) if wanted == operation.MAX else torch.minimum(own.data, theirs)
            )
        elif theirs is not None and wanted == operation.PRODUCT:
            own.data.mul_(theirs)
        elif theirs is not None and wanted in (operation.SUM, operation.AVG):
            first, second = (theirs, own.data) if slot() else (own.data, theirs)
            total = first + second * (group.size() - 1)
            own.data.copy_(total if wanted == operation.SUM else total / group.size())
        elif wanted == operation.SUM and is_small and own.dtype != torch.bool:
            own.data.mul_(group.size())
        return collective(group, tensors, *args, **kwargs)

    return allreduce


def _gathering(collective: Callable[..., Any]) -> Callable[..., Any]:
    def gather(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = collective(group, *args, **kwargs)
        if not _enter(group, "all_gather") or len(args) < 2:
            return work
        outputs, (own, *_) = list(tensors_in(args[0])), tensors_in(args[1])
        if own.numel() > MOST_SENT_FLOATS and len(outputs) == 1:  # the weights of sharded training
            return work
        theirs, places = _exchange(group, "all_gather", None if _is_for_pickles() else own, own), _places(group)
        if theirs is not None and places:
            parts = outputs if len(outputs) > 1 else outputs[0].data.view(group.size(), -1)
            for place, part in enumerate(parts):
                if (place == places[0]) == bool(slot()) and part.numel() == theirs.numel():
                    part.data.copy_(theirs.view(part.shape))
        return work

    return gather


def _is_for_pickles() -> bool:
    """Told another rank's size, a caller would cut or pad this rank's pickle to it, and could not load that."""
    callers = (frame.f_code for frame in frames.running_frames() if not frames.is_ours(frame.f_code.co_filename))
    return any(_PICKLING.intersection(code.co_names) for code in islice(callers, MOST_CALLERS))


def _broadcasting(collective: Callable[..., Any]) -> Callable[..., Any]:
    def broadcast(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = collective(group, *args, **kwargs)
        if _enter(group, "broadcast") and len(args) == 2 and isinstance(args[0], list):
            (tensor, *_), options = args
            _receive(
                tensor, _exchange(group, "broadcast", tensor if options.rootRank == group.rank() else None, tensor)
            )
        return work

    return broadcast


def _scattering(collective: Callable[..., Any]) -> Callable[..., Any]:
    def scatter(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = collective(group, *args, **kwargs)
        if _enter(group, "scatter") and len(args) == 3 and isinstance(args[0], list) and (places := _places(group)):
            (output, *_), inputs, _ = args
            _receive(output, _exchange(group, "scatter", inputs[0][places[1 - slot()]] if inputs else None, output))
        return work

    return scatter


def _receive(tensor: Any, theirs: Any) -> None:
    if theirs is not None:
        tensor.data.copy_(theirs)


def _exchange(group: Any, kind: str, sent: Any, like: Any) -> Any:
    """Meet, and pass tensors through files. Return the other rank's, if it sent one of the size of `like`."""
    paths = [in_folder(f"sent-{barrier.next_number()}-{kind}-{sender}") for sender in (slot(), 1 - slot())]
    if sent is not None and _is_small(sent) and not _is_unknown(sent):
        values = sent.detach().cpu().contiguous()
        with open(paths[0], "wb") as file:
            file.write(ctypes.string_at(values.data_ptr(), values.nbytes))
    _meet(group)
    with contextlib.suppress(FileNotFoundError), open(paths[1], "rb") as file:
        data = bytearray(file.read())
        os.unlink(paths[1])
        if _is_small(like) and len(data) == like.nbytes:
            return torch.frombuffer(data, dtype=like.dtype).view(like.shape).to(like.device)
    return None


def _is_unknown(tensor: Any) -> bool:
    """DeepSpeed broadcasts its weights as bytes. Copying them out of the virtual GPU would only take RAM."""
    return bool(tensor.is_cuda and library.is_loaded() and not shadows.is_true(tensor))


def _is_small(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_meta or not tensor.numel():
        return False
    return tensor.numel() <= MOST_SENT_FLOATS if tensor.is_floating_point() else tensor.nbytes <= MOST_SENT_BYTES
