"""How a model's files are refused."""

from typing import Any

MAX_DIMENSION = 2**24
CORRECT_IT = "correct it, or set model.params"


class Unsized(Exception):
    """The message says what is wrong with a file; `fix` says what to do."""

    def __init__(self, problem: str, fix: str = "fetch it again, or set model.params") -> None:
        super().__init__(problem)
        self.fix = fix


def dimension(key: str, value: Any) -> int:
    """Check a config's size. Null is 0, which stands for a derived value. A square image may be written as a pair."""
    if isinstance(value, list) and value and all(side == value[0] for side in value):
        value = value[0]
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        value = int(value)
    if value is None:
        return 0
    if not isinstance(value, int | float) or not 0 <= value <= MAX_DIMENSION or value != int(value):
        raise Unsized(f"{key} is not a whole number from 0 to {MAX_DIMENSION:,}", CORRECT_IT)
    return int(value)
