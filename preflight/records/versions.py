"""Comparing the dotted versions of drivers, toolkits and packages."""

import re


def release(version: str | None) -> tuple[int, ...]:
    """The leading numbers: `2.8.0a0+cu128` gives (2, 8, 0). Empty when there are none.

    Driver and vendor versions are not PEP 440, and a nightly counts as the release that it leads to.
    """
    numbers = re.match(r"\s*v?(\d{1,9}(?:\.\d{1,9})*)", version or "")
    return tuple(int(part) for part in numbers[1].split(".")) if numbers else ()
