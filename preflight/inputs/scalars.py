"""Values as people write them. Each parser raises ValueError with what it expected."""

import math
import re
from typing import Any

LARGEST = 2**62  # beyond any real size or count, and small enough that products of them stay finite

_NUMBER = r"([+-]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)"
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class WrittenFloat(float):
    """A float that remembers its spelling, so that the version `3.10` does not become `3.1`."""

    text: str

    def __new__(cls, text: str) -> "WrittenFloat":
        number = super().__new__(cls, text.replace("_", ""))
        number.text = text
        return number

    def __getnewargs__(self) -> tuple[str]:  # type: ignore[override]
        return (self.text,)


def text(value: Any) -> str:
    """Return a scalar as it was written."""
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float):
        return str(value)
    raise ValueError("text")


def _with_unit(value: Any, expected: str) -> tuple[int | float, str]:
    written = text(value).strip().lower() if isinstance(value, str | int | float) else ""
    if re.match(r"[1-9]\d{0,2}(,\d{3})+(?![\d,])", written):
        written = written.replace(",", "")
    match = len(written) < 100 and re.fullmatch(_NUMBER + r"\s*([a-z]*)", written)
    if not match:
        raise ValueError(expected)
    digits = match[1].replace("_", "")
    amount = int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    if not math.isfinite(amount):
        raise ValueError(expected)
    return amount, match[2]


def _bounded(amount: float, expected: str) -> int:
    if not 0 <= amount <= LARGEST:
        raise ValueError(expected)
    return round(amount)


def number(value: Any) -> float:
    """Read a number that is not negative."""
    amount, unit = _with_unit(value, expected := "a number, 0 or more")
    if unit or not 0 <= amount <= LARGEST:
        raise ValueError(expected)
    return amount


def integer(value: Any, least: int = 0, most: int = 2**31) -> int:
    """Read a whole number, also from `"8"`, `8.0` or `1e3`."""
    amount, unit = _with_unit(value, expected := f"a whole number, {least} or more")
    if unit or amount != int(amount) or amount < least:
        raise ValueError(expected)
    if amount > most:
        raise ValueError(f"a whole number from {least} to {most:,}")
    return int(amount)


def count(value: Any) -> int:
    """Read a count, which may end in K, M, B or T."""
    amount, unit = _with_unit(value, expected := "a count such as 8.03B, 125M or 7e9")
    if unit not in _COUNT_UNITS or (not unit and amount != int(amount)):
        raise ValueError(expected)
    return _bounded(amount * _COUNT_UNITS[unit], expected)


def size(value: Any) -> int:
    """Read a number of bytes. `GiB`, `Gi` and `G` are binary; `GB` is decimal."""
    amount, unit = _with_unit(value, expected := "a size such as 64GiB, or a number of bytes")
    if unit in ("", "b") and amount == int(amount):
        return _bounded(amount, expected)
    if not re.fullmatch(r"[kmgtp](i|ib|b)?", unit):
        raise ValueError(expected)
    base = 1000 if unit[1:] == "b" else 1024
    return _bounded(amount * base ** ("kmgtp".index(unit[0]) + 1), expected)


def boolean(value: Any) -> bool:
    """Read `true`, `yes`, `on` or `1`, and their opposites."""
    word = str(value).strip().lower() if isinstance(value, str | int) else ""
    if word not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[word]


def is_empty(value: Any) -> bool:
    """Say whether a value is left empty, which means "not given" and never zero."""
    return value is None or (isinstance(value, str) and not value.strip())


def shown(value: Any) -> str:
    """Return a user's value, short enough for an error message."""
    written = repr(value)
    return written if len(written) <= 60 else written[:57] + "..."
