"""Python source as a syntax tree."""

import ast
import warnings
from functools import lru_cache

from preflight.inputs.deadline import within
from preflight.inputs.files import READ_SECONDS, decode, open_regular
from preflight.job.scope import Scope
from preflight.records.units import MiB, size_text

MAX_SCRIPT_BYTES = MiB


def read_start(path: str, limit: int) -> tuple[str, bool]:
    """Return up to `limit` bytes as text, and whether that is the whole file."""
    with open_regular(path) as file:
        data = file.read(limit + 1)
    return decode(data[:limit]), len(data) <= limit


def load(place: str, scope: Scope) -> str:
    """Return a whole script, which the job itself may supply. Raises OSError, ValueError or Stalled."""
    if place in scope.mounted:
        return scope.mounted[place]
    text, is_whole = within(READ_SECONDS, lambda: read_start(place, MAX_SCRIPT_BYTES))
    if not is_whole:
        raise ValueError(f"it is larger than {size_text(MAX_SCRIPT_BYTES)}")
    return text


@lru_cache(maxsize=16)  # a job script may launch one script many times
def parse(text: str) -> ast.Module:
    """Return the syntax of Python source. Raises SyntaxError or ValueError."""
    if "\0" in text:
        raise ValueError("it is not text")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's escapes in strings
            return ast.parse(text)
    except (RecursionError, MemoryError):
        raise ValueError("it is nested too deeply") from None


def is_main_guard(test: ast.expr) -> bool:
    """Say whether a test is `__name__ == "__main__"`."""
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
    return False
