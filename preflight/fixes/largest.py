"""The largest batch and sequence length that fit on the GPU."""

from collections.abc import Callable, Mapping
from typing import Any

from preflight.records.context import Context

BATCH, LENGTH = "train.batch_size", "train.seq_len"
_MOST = {BATCH: 2**20, LENGTH: 2**22}
_FIRST_TRY = {BATCH: 1, LENGTH: 1024}


def fits_up_to(ctx: Context) -> dict[str, int] | None:
    """Return the largest value of each key at which `high` fits, the others unchanged.

    A key is left out if no value fits, or if it makes no difference. None: the model or the card is unknown.
    """
    if ctx.estimates.gpu is None or ctx.capacity("gpu") is None:
        return None
    found = {key: largest_value(ctx, key) for key in (BATCH, LENGTH)}
    return {key: value for key, value in found.items() if value}


def largest_value(ctx: Context, key: str, changes: Mapping[str, Any] | None = None) -> int | None:
    """Return the largest value of one key at which `high` fits, once these other changes are made."""
    capacity = ctx.capacity("gpu")
    if capacity is None:
        return None

    def need(value: int) -> int | None:
        is_as_given = not changes and value == ctx.job.value(key) and ctx.job.is_certain(key)
        estimate = (ctx if is_as_given else ctx.sketch({**(changes or {}), key: value}, "gpu")).estimates.gpu
        return estimate.high if estimate else None

    return _largest(need, capacity.free, min(ctx.job.value(key) or _FIRST_TRY[key], _MOST[key] // 2), _MOST[key])


def _largest(need: Callable[[int], int | None], room: int, first: int, most: int) -> int | None:
    """Find where a growing need crosses `room`.

    The need is nearly a straight line, so the line through the last two points gets there in a few tries.
    Every third try halves the interval instead, which bounds the search where it is not.
    """
    fits, fails = 0, most + 1
    points: list[tuple[int, int]] = []
    value = first
    while fails - fits > 1:
        size = need(value)
        if size is None:
            return None
        if size <= room:
            fits = value
        else:
            fails = value
        points.append((value, size))
        value = min(max(_next_try(points, room, fits, fails), fits + 1), fails - 1)
    return fits if 0 < fits < most else None


def _next_try(points: list[tuple[int, int]], room: int, fits: int, fails: int) -> int:
    value, size = points[-1]
    if len(points) == 1:
        return value * room // max(size, 1) if size <= room else 1
    earlier_value, earlier_size = points[-2]
    is_flat = (size - earlier_size) * (value - earlier_value) <= 0
    if is_flat and size <= room:
        return min(value * 16, (fits + fails) // 2)
    if is_flat or (len(points) > 5 and len(points) % 3 == 0):
        return (fits + fails) // 2
    return value + (room - size) * (value - earlier_value) // (size - earlier_size)
