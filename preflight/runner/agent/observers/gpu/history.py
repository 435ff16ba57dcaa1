"""Replays the record that torch's allocator keeps, to find what was alive when it held the most."""

from __future__ import annotations

from itertools import accumulate
from typing import Any, NamedTuple

import torch

from ... import frames, heap

MOST_EVENTS = 100_000  # the allocator then drops the oldest

# Code that allocates gathered weights and the buffers of collectives.
_SHARDING_CODE = ("/fsdp/", "/zero/partition", "/zero/stage", "/nn/parallel/distributed")


class Block(NamedTuple):
    """An allocation that was alive at the peak."""

    address: int
    size: int
    is_old: bool  # it is older than the record
    survives: bool  # it is still alive
    is_sharding: bool


def _is_kept() -> bool:
    """The cudaMallocAsync allocator keeps no record."""
    return torch.cuda.get_allocator_backend() == "native"


def restart() -> None:
    """Drop the record so far, and keep a new one."""
    if not _is_kept():
        return
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.memory._record_memory_history("all", context="all", stacks="python", max_entries=MOST_EVENTS)


@heap.without_collections()
def at_peak(device: int, otherwise: str | None) -> tuple[list[Block], str | None]:
    """Return the blocks that were alive at the record's peak, and the user's line that reached it, or `otherwise`."""
    if not _is_kept():
        return [], None
    snapshot: Any = torch.cuda.memory._snapshot()
    events = [event for event in snapshot["device_traces"][device] if event["action"] in ("alloc", "free_requested")]
    levels = [0, *accumulate(event["size"] if event["action"] == "alloc" else -event["size"] for event in events)]
    top = levels.index(max(levels))
    before, after = events[:top], events[top:]

    alive = _alive_now(snapshot, device)
    for event in reversed(after):
        if event["action"] == "alloc":
            alive.pop(event["addr"], None)
        else:
            alive[event["addr"]] = event
    born = {event["addr"]: event for event in before if event["action"] == "alloc"}
    changed = {event["addr"] for event in after}
    blocks = [
        Block(address, last["size"], address not in born, address not in changed, _is_sharding(born.get(address, last)))
        for address, last in alive.items()
    ]
    return blocks, frames.user_line(_stack(before[-1]), otherwise) if before else None


def _alive_now(snapshot: Any, device: int) -> dict[int, Any]:
    alive = {}
    for segment in snapshot["segments"]:
        address = segment["address"]
        for block in segment["blocks"]:
            if segment["device"] == device and block["state"] == "active_allocated":
                alive[address] = {**block, "size": block["requested_size"]}
            address += block["size"]
    return alive


def _stack(event: Any) -> list[tuple[str, int]]:
    return [(frame["filename"], frame["line"]) for frame in event.get("frames", ())]


def _is_sharding(event: Any) -> bool:
    """Whether the innermost code, apart from ours and torch's dispatch to it, is of that kind."""
    for frame in event.get("frames", ()):
        path = frame["filename"]
        if not frames.is_dispatch(path):
            return any(part in path for part in _SHARDING_CODE)
    return False
