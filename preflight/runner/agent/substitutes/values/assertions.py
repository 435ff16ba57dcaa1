"""Tells which answer a test such as `assert x.all()` or `if x.any(): raise` needs, from the caller's bytecode.

Invented values cannot keep every promise that real ones do, such as probabilities that sum to one.
"""

from __future__ import annotations

import dis
from functools import lru_cache
from types import CodeType

from ... import frames

# They may stand between the call that gives a truth value and the jump that tests it.
_PASSING = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")


def answer_that_passes() -> bool | None:
    """Return the truth value with which the code that is asking raises no exception. None if either will do."""
    for frame in frames.running_frames():
        if not frames.is_dispatch(frame.f_code.co_filename):
            return _answer_at(frame.f_code, frame.f_lasti)
    return None


@lru_cache(maxsize=None)
def _answer_at(code: CodeType, offset: int) -> bool | None:
    instructions = [one for one in dis.get_instructions(code) if one.opname not in _PASSING]
    ahead = [one for one in instructions if one.offset >= offset]
    if ahead and ahead[0].opname.startswith("CALL"):  # `.item()`
        ahead = ahead[1:]
    if not ahead or not ahead[0].opname.startswith("POP_JUMP") or not ahead[0].opname.endswith(("TRUE", "FALSE")):
        return None
    jump, *following = ahead
    jumps_on = jump.opname.endswith("TRUE")
    if _raises(following):
        return jumps_on
    return not jumps_on if _raises([one for one in instructions if one.offset >= jump.argval]) else None


def _raises(instructions: list[dis.Instruction]) -> bool:
    """Whether these run straight into a `raise`."""
    for instruction in instructions:
        if instruction.opname == "RAISE_VARARGS":
            return True
        if "JUMP" in instruction.opname or "RETURN" in instruction.opname or instruction.opname == "FOR_ITER":
            return False
    return False
