"""Python source as a syntax tree."""

import ast
import warnings

from preflight.inputs.files import decode, open_regular


def read_start(path: str, limit: int) -> tuple[str, bool]:
    """Up to `limit` bytes as text, and whether that is the whole file."""
    with open_regular(path) as file:
        data = file.read(limit + 1)
    return decode(data[:limit]), len(data) <= limit


def parse(text: str) -> ast.Module:
    """Raises SyntaxError or ValueError."""
    if "\0" in text:
        raise ValueError("it is not text")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's escapes in strings
            return ast.parse(text)
    except (RecursionError, MemoryError):
        raise ValueError("it is nested too deeply") from None


def is_main_guard(test: ast.expr) -> bool:
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
    return False
