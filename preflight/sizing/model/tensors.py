"""The tensors that a weights file lists."""

import math
from typing import Any, NamedTuple, TypeGuard

MAX_RANK = 64


class Tensor(NamedTuple):
    """One tensor of a weights file."""

    name: str  # the keys that lead to it, joined by dots
    values: int
    dtype: str | None  # None for types of 8 bits or fewer that we have no name for


class Contents(NamedTuple):
    """What a weights file holds."""

    format: str
    total_bytes: int
    tensors: list[Tensor]  # tied ones once
    unsafe_globals: tuple[str, ...] = ()


def count_values(shape: Any) -> int:
    """Count the numbers in a tensor of a shape that a file claims."""
    if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK or not all(is_count(side) for side in shape):
        raise ValueError("a tensor has an impossible shape")
    return int(math.prod(shape))


def is_count(value: Any) -> TypeGuard[int]:
    """Tell whether a file's value can be a size."""
    return type(value) is int and 0 <= value < 2**63
