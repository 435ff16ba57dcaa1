"""The values of tensors on the virtual GPU, whose memory holds nothing.

A small storage may have a shadow: a copy on the CPU that lives as long as it does. Its values are true if they were
computed from true ones alone. Values that nobody knows are invented when they are needed.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

KiB, MiB = 2**10, 2**20

MOST_INVENTED_ELEMENTS = 8 * MiB
TINY_BYTES = 16 * KiB

_INDEX_TYPES = (torch.bool, torch.int32, torch.int64)
_PATTERN_LENGTH = 65521  # a prime, so that the rows of a matrix differ
_ATTRIBUTE = "_preflight_shadow"


class Budget:
    """Limits the shadows of one kind. Once they hold `total` bytes, only tiny ones are added."""

    def __init__(self, each: int, total: int) -> None:
        self.each, self.total = each, total
        self.held = 0

    def allows(self, size: int) -> bool:
        """Whether a storage of this size may have a shadow."""
        return size <= (self.each if self.held < self.total else TINY_BYTES)


# Apart, so that a model's many small weights cannot crowd out the masks and indices that become shapes and branches.
INDICES = Budget(each=8 * MiB, total=256 * MiB)
NUMBERS = Budget(each=256 * KiB, total=32 * MiB)


class Shadow:
    """A storage's bytes on the CPU."""

    def __init__(self, size: int, budget: Budget) -> None:
        self.size, self._budget = size, budget
        self.is_true = False
        budget.held += size
        self._storage = torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()

    def __del__(self) -> None:
        self._budget.held -= self.size

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the part of these bytes that the tensor on the card stands for."""
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(self._storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _budget(tensor: torch.Tensor) -> Budget:
    return INDICES if tensor.dtype in _INDEX_TYPES else NUMBERS


def is_small(tensor: torch.Tensor) -> bool:
    """Whether its storage may have a shadow."""
    return _budget(tensor).allows(tensor.untyped_storage().nbytes())


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether it covers all of its storage."""
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def shadow_of(tensor: torch.Tensor) -> Shadow | None:
    """Return its storage's shadow. One from before the storage was resized does not count."""
    storage = tensor.untyped_storage()
    shadow: Shadow | None = getattr(storage, _ATTRIBUTE, None)
    return shadow if shadow and shadow.size == storage.nbytes() else None


def is_true(tensor: torch.Tensor) -> bool:
    """Whether a real GPU would hold the values that `read` gives."""
    shadow = shadow_of(tensor)
    return shadow.is_true if shadow else not tensor.numel()


def read(tensor: torch.Tensor) -> torch.Tensor:
    """Return its values on the CPU, known or invented."""
    shadow = shadow_of(tensor)
    return shadow.view(tensor) if shadow else invent(tensor)


def write(tensor: torch.Tensor, values: Any, are_true: bool) -> None:
    """Give it these values, which are a CPU tensor or a number, if it is small enough to keep them."""
    if not is_small(tensor):
        forget(tensor)
        return
    shadow = shadow_of(tensor)
    if not shadow:
        shadow = Shadow(tensor.untyped_storage().nbytes(), _budget(tensor))
        setattr(tensor.untyped_storage(), _ATTRIBUTE, shadow)
    shadow.view(tensor).copy_(values)
    shadow.is_true = are_true and (shadow.is_true or is_whole(tensor))


def forget(tensor: torch.Tensor) -> None:
    """Mark its storage's values as unknown."""
    vars(tensor.untyped_storage()).pop(_ATTRIBUTE, None)


def invent(tensor: torch.Tensor) -> torch.Tensor:
    """Make up its values: the same each time, so that a recomputed forward pass takes the same branches.

    Floats lie between 0 and 1, as probabilities, boxes and losses may, and they vary, so that a router spreads its
    tokens. A mask keeps everything, which needs the most memory. An integer is 1, which can be divided by.
    """
    if not tensor.is_floating_point():
        return torch.ones(tensor.shape, dtype=tensor.dtype, device="cpu")
    start, count = tensor.storage_offset() % _PATTERN_LENGTH, tensor.numel()
    pattern = _pattern()
    if start + count > _PATTERN_LENGTH:
        pattern = pattern.repeat((start + count) // _PATTERN_LENGTH + 1)
    return pattern[start : start + count].to(tensor.dtype, copy=True).view(tensor.shape)


@lru_cache(maxsize=None)
def _pattern() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.empty(_PATTERN_LENGTH, dtype=torch.float32, device="cpu").uniform_(0.05, 0.95, generator=generator)
