"""Reading and changing what running frames hold: their variables, and the iterators of their `for` loops.

Python offers no way to a loop's iterator, and before 3.13 `f_locals` keeps a copy of every variable, which would keep
tensors alive. So this reads CPython's own slots. It finds them by trial, and `is_supported` tests the result.
"""

from __future__ import annotations

import ctypes
import dis
import inspect
import itertools
import sys
from bisect import bisect_right
from functools import lru_cache
from types import CellType, CodeType, FrameType
from typing import Any, Iterator

WORD = ctypes.sizeof(ctypes.c_void_p)
HEADER = object.__basicsize__
MOST_HEADER_WORDS = 64  # of a frame, before its first variable

_NEVER_GO_ON = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_ABSOLUTE")


def word_at(address: int) -> ctypes.c_ssize_t:
    """Return a live view of one word of memory."""
    return ctypes.c_ssize_t.from_address(address)


def _start_of(frame: FrameType) -> int:
    if sys.version_info >= (3, 11):  # the frame object only points to the frame
        return word_at(id(frame) + HEADER + WORD).value
    return id(frame)


@lru_cache(maxsize=None)
def _first_slot() -> int:
    def find(marker: object) -> int:
        start = _start_of(sys._getframe())
        for index in range(MOST_HEADER_WORDS):
            if word_at(start + index * WORD).value & -WORD == id(marker):
                return index
        raise LookupError

    return find(object())


def _slot(frame: FrameType, index: int) -> ctypes.c_ssize_t:
    return word_at(_start_of(frame) + (_first_slot() + index) * WORD)


def _object_in(slot: ctypes.c_ssize_t) -> Any:
    address = slot.value & -WORD  # Python 3.14 keeps tags in the lowest bits
    return ctypes.cast(address, ctypes.py_object).value if address else None


@lru_cache(maxsize=None)
def _slot_names(code: CodeType) -> tuple[str, ...]:
    cells = code.co_cellvars
    if sys.version_info >= (3, 11):  # an argument that is a cell has one slot
        cells = tuple(name for name in cells if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars


def _has_slots(frame: FrameType) -> bool:
    return sys.version_info < (3, 13) and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _is_cell(code: CodeType, name: str) -> bool:
    return name in code.co_cellvars or name in code.co_freevars


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's own variables."""
    if not _has_slots(frame):
        return dict(frame.f_locals)
    found = {}
    for index, name in enumerate(_slot_names(frame.f_code)):
        value = _object_in(_slot(frame, index))
        if type(value) is CellType and _is_cell(frame.f_code, name):
            try:
                value = value.cell_contents
            except ValueError:  # it has no value yet
                continue
        found[name] = value
    return found


def assign(frame: FrameType, name: str, number: int) -> None:
    """Give another value to a variable that holds a number."""
    if not _has_slots(frame):
        frame.f_locals[name] = number
        return
    names = _slot_names(frame.f_code)
    slot = _slot(frame, len(names) - 1 - names[::-1].index(name))
    if _is_cell(frame.f_code, name):
        _object_in(slot).cell_contents = number
        return
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(number))
    slot.value = id(number)  # the old number is never freed, which costs less than a mistake here would


def loop_iterators(frame: FrameType) -> list[Any]:
    """Return the iterators of the `for` loops that a frame is in, outermost first."""
    return [_object_in(_slot(frame, index)) for index in _iterator_slots(frame)]


def lists_being_built(frame: FrameType) -> list[list[Any]]:
    """Return the lists of the comprehensions that a frame is in. Each lies just below its first iterator."""
    first = len(_slot_names(frame.f_code))
    below = [_object_in(_slot(frame, index - 1)) for index in _iterator_slots(frame) if index > first]
    return [one for one in below if type(one) is list]


def _iterator_slots(frame: FrameType) -> list[int]:
    offsets, loops = _loops_by_instruction(frame.f_code)
    places = loops.get(offsets[bisect_right(offsets, frame.f_lasti) - 1], ())
    return [len(_slot_names(frame.f_code)) + place for place in places]


@lru_cache(maxsize=None)
def _loops_by_instruction(code: CodeType) -> tuple[list[int], dict[int, tuple[int, ...]]]:
    """Follow the stack's depth through the code, to learn where on it the iterators lie at each instruction."""
    instructions = list(dis.get_instructions(code))
    offsets = [one.offset for one in instructions]
    index_of = {offset: index for index, offset in enumerate(offsets)}
    loops: dict[int, tuple[int, ...]] = {}
    pending: list[tuple[int, int, tuple[int, ...]]] = [(0, 0, ())]
    while pending:
        index, depth, places = pending.pop()
        if index == len(instructions) or offsets[index] in loops:
            continue
        one = instructions[index]
        depth = max(depth, 0)  # a generator starts by popping a value that no instruction pushed
        places = tuple(place for place in places if place < depth)
        if one.opname == "FOR_ITER" and depth - 1 not in places:
            places += (depth - 1,)
        loops[one.offset] = places
        if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs:
            pending.append((index_of[one.argval], depth + dis.stack_effect(one.opcode, one.arg, jump=True), places))
        if one.opname not in _NEVER_GO_ON and not one.opname.startswith("JUMP_BACKWARD"):
            pending.append((index + 1, depth + dis.stack_effect(one.opcode, one.arg, jump=False), places))
    return offsets, loops


def enumerate_index(iterator: Any) -> ctypes.c_ssize_t:
    """Return a live view of the number that an `enumerate` gives next."""
    return word_at(id(iterator) + HEADER)


def islice_fields(iterator: Any) -> tuple[ctypes.c_ssize_t, int]:
    """Return a live view of how many items an `islice` has taken, and its end, which is -1 if it has none."""
    return word_at(id(iterator) + HEADER + 4 * WORD), word_at(id(iterator) + HEADER + 2 * WORD).value


@lru_cache(maxsize=None)
def is_supported() -> bool:
    """Say whether this interpreter lays its frames out as this module expects."""
    if sys.implementation.name != "cpython" or not (3, 9) <= sys.version_info[:2] <= (3, 14):
        return False
    outer, inner = enumerate("ab", 7), itertools.islice(itertools.count(), 5)

    def loops(shared: int) -> Iterator[object]:
        for _ in outer:
            for _ in inner:
                yield lambda: shared

    generator: Any = loops(3)
    next(generator)
    try:
        first = len(_slot_names(generator.gi_code))
        addresses = [_slot(generator.gi_frame, first + place).value & -WORD for place in (0, 1)]
    except LookupError:
        return False
    taken, end = islice_fields(inner)
    if addresses != [id(outer), id(inner)] or (enumerate_index(outer).value, taken.value, end) != (8, 1, 5):
        return False
    return loop_iterators(generator.gi_frame) == [outer, inner]
