"""The values of tensors on the virtual GPU, whose memory holds nothing.

A storage may have a shadow that lives as long as it does: a copy on the CPU, or the recipe for one. Its values are true
if they follow from true ones alone. Values that nobody knows are invented when they are needed.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch

KiB, MiB = 2**10, 2**20

MOST_INVENTED_ELEMENTS = 8 * MiB
TINY_BYTES = 16 * KiB

# How far values can be trusted. Assumed ones are taken for true, but fail no job: another rank, or a kernel that was
# launched out of our sight, may have written others.
UNKNOWN, INVENTED, ASSUMED, TRUE = range(4)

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
LARGE = Budget(each=128 * MiB, total=384 * MiB)  # only for true values


class Layout(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        """Return this tensor's."""
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())


class Shadow:
    """A storage's bytes at one moment. An operator that changes the storage gives it a new shadow."""

    def __init__(self, size: int, trust: int) -> None:
        self.size, self.trust = size, trust
        self.storage: Any = None  # on the CPU; None until the recipe has been followed
        self.recipe: Any = None
        self.readers = 0  # how many recipes still need these bytes
        self._budget: Budget | None = None

    def __del__(self) -> None:
        if self._budget:
            self._budget.held -= self.size

    def hold(self, storage: Any, dtype: torch.dtype) -> None:
        """Take this CPU storage for its bytes."""
        self.storage, self.recipe = storage, None
        self._budget = _budget(dtype) if _budget(dtype).allows(self.size) else LARGE
        self._budget.held += self.size

    def take(self, values: torch.Tensor, layout: Layout) -> None:
        """Hold these values, which nobody else changes, in this layout."""
        if Layout.of(values) == layout and values.untyped_storage().nbytes() == self.size:
            self.hold(values.untyped_storage(), layout.dtype)
            return
        self.hold(zeros(self.size), layout.dtype)
        view(self.storage, layout).copy_(values)


def zeros(size: int) -> Any:
    """Return a new storage on the CPU."""
    return torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()


def view(storage: Any, layout: Layout) -> torch.Tensor:
    """Return a tensor that lies in this CPU storage."""
    return torch.empty(0, dtype=layout.dtype, device="cpu").set_(storage, *layout[1:])


def _budget(dtype: torch.dtype) -> Budget:
    return INDICES if dtype in _INDEX_TYPES else NUMBERS


def resident_bytes() -> int:
    """Return the RAM that all shadows hold."""
    return INDICES.held + NUMBERS.held + LARGE.held


def has_room(size: int, dtype: torch.dtype) -> bool:
    """Whether so many bytes of true values may be held."""
    return _budget(dtype).allows(size) or LARGE.allows(size)


def is_small(tensor: torch.Tensor) -> bool:
    """Whether its storage may have a shadow even if the values are invented."""
    return _budget(tensor.dtype).allows(tensor.untyped_storage().nbytes())


def shadow_of(tensor: torch.Tensor) -> Shadow | None:
    """Return its storage's shadow."""
    return shadow_in(tensor.untyped_storage())


def shadow_in(storage: Any) -> Shadow | None:
    """Return the shadow of a storage on the card. One from before it was resized does not count."""
    shadow: Shadow | None = vars(storage).get(_ATTRIBUTE)
    return shadow if shadow and shadow.size == storage.nbytes() else None


def trust_in(tensor: torch.Tensor) -> int:
    """Say how far its values can be trusted."""
    if not tensor.numel():
        return TRUE
    shadow = shadow_of(tensor)
    return shadow.trust if shadow else UNKNOWN


def is_true(tensor: torch.Tensor) -> bool:
    """Whether its values follow from true ones alone."""
    return trust_in(tensor) >= ASSUMED


def attach(tensor: torch.Tensor, trust: int) -> Shadow:
    """Give its storage a new shadow, which has yet to be filled."""
    storage = tensor.untyped_storage()
    shadow = vars(storage)[_ATTRIBUTE] = Shadow(storage.nbytes(), trust)
    return shadow


def read(tensor: torch.Tensor) -> torch.Tensor:
    """Return its values on the CPU: those that have been computed, or invented ones."""
    shadow = shadow_of(tensor)
    if shadow and shadow.storage is not None:
        return view(shadow.storage, Layout.of(tensor))
    return invent(tensor)


def write(tensor: torch.Tensor, values: torch.Tensor, trust: int) -> None:
    """Give a new tensor these values from the CPU, if there is room for them."""
    is_kept = is_small(tensor) or (trust >= ASSUMED and LARGE.allows(tensor.untyped_storage().nbytes()))
    if is_kept:
        attach(tensor, trust).take(values, Layout.of(tensor))


def forget(tensor: torch.Tensor) -> None:
    """Mark its storage's values as unknown."""
    forget_storage(tensor.untyped_storage())


def forget_storage(storage: Any) -> None:
    """Mark the values of a storage on the card as unknown."""
    vars(storage).pop(_ATTRIBUTE, None)


def forget_if_large(storage: Any) -> None:
    """Forget the values of a storage on the card, unless they are few."""
    if storage.nbytes() > NUMBERS.each:
        forget_storage(storage)


def distrust(storage: Any) -> None:
    """Take note that something out of our sight may have written to a storage on the card."""
    if shadow := shadow_in(storage):
        shadow.trust = min(shadow.trust, ASSUMED)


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
