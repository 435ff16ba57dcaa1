"""Measuring parsed records as the Python objects that they are."""

from collections.abc import Iterable
from sys import getsizeof
from typing import Any

from preflight.records.units import PAGE_BYTES
from preflight.sizing.dataset.formats import Piece

POINTER_BYTES = 8
SMALL_OBJECT_BYTES = 512  # beyond it an object comes from malloc, which adds a header
ALIGNMENT = 16
LAST_SHARED = 256  # of the integers that CPython keeps one of
ONE_DIGIT = 2**30  # integers below it all have one size
LONG_LIST = 8  # items, from which looking at their types at once saves time
# The sum of object sizes was 6% below to 2% above measured RAM; other versions of Python differ a little more.
OBJECTS_LOW = 0.85
OBJECTS_HIGH = 1.15


def allocated(value: object) -> int:
    """Count the bytes that Python allocates for one object alone."""
    size = getsizeof(value)
    if size > SMALL_OBJECT_BYTES:  # malloc keeps a header
        size += POINTER_BYTES
    return -(-size // ALIGNMENT) * ALIGNMENT


def _is_shared(value: object) -> bool:
    """Python keeps one of each of these."""
    if isinstance(value, str):
        return len(value) < 2 and value < "\u0100"
    return value is None or (isinstance(value, int) and -5 <= value <= LAST_SHARED)


def _number_bytes(values: list[Any]) -> int | None:
    """Of the items of a long list of floats or of token ids, which are most of some files. None for any other list."""
    kinds = set(map(type, values)) if len(values) >= LONG_LIST else None
    if kinds == {float}:
        return len(values) * allocated(0.5)
    if kinds == {int} and min(values) >= 0 and max(values) < ONE_DIGIT:
        return sum(value > LAST_SHARED for value in values) * allocated(LAST_SHARED + 1)
    return None


def measure(records: Iterable[Any], disk: int, shares_keys: bool = False) -> Piece:
    """Measure a list of these records. One `json.loads` makes each key once; a call a line makes it each time."""
    samples = size = touched = key_size = numbers = letters = 0
    for record in records:
        samples += 1
        keys: set[str] = set()
        unseen = [record]
        while unseen:
            value = unseen.pop()
            if isinstance(value, dict):
                keys.update(value)
                unseen += value.values()
            elif isinstance(value, list):
                if (own := _number_bytes(value)) is None:
                    unseen += value
                else:
                    size, touched, numbers = size + own, touched + own, numbers + len(value)
            elif isinstance(value, str):
                letters += len(value)
            elif value is not None:
                numbers += 1
            if not _is_shared(value):
                size += (own := allocated(value))
                touched += min(own, PAGE_BYTES)
        key_size += sum(allocated(key) for key in keys if not _is_shared(key))
    size += samples * POINTER_BYTES
    held_keys = 0 if shares_keys else key_size
    return Piece(
        disk=disk,
        samples=samples,
        ram=size + held_keys,
        low=size * OBJECTS_LOW,
        high=(size + held_keys) * OBJECTS_HIGH,
        values=numbers if numbers > letters else 0,
        touched=max(1, touched + held_keys),
    )


def width_of(text: str) -> int:
    """Give the bytes that each character of a string takes: its widest one decides."""
    widest = "a" if text.isascii() else max(text)
    return 1 if widest < "\u0100" else 2 if widest < "\U00010000" else 4
