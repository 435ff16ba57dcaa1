"""Comparing the dotted versions of drivers, toolkits and packages."""

import operator
import re
from functools import lru_cache

_PLAIN = r"\d{1,9}(?:\.\d{1,9}){0,3}"
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


@lru_cache(maxsize=256)
def release(version: str | None) -> tuple[int, ...]:
    """Return the leading numbers of a driver's or a toolkit's version, which is not PEP 440. Empty if there are none.

    `2.8.0a0+cu128` gives (2, 8, 0).
    """
    numbers = re.match(r"\s*v?(\d{1,9}(?:\.\d{1,9})*)", version or "")
    return tuple(int(part) for part in numbers[1].split(".")) if numbers else ()


def satisfies(version: str | None, specifier: str) -> bool | None:
    """Say whether a Python package's version is in a range such as `>=2.3,<3`. None where either cannot be read.

    A nightly or a vendor's build, such as `2.6.0a0+abc`, also counts as the release that it leads to.
    """
    if not version:
        return None
    plain = re.fullmatch(rf"({_PLAIN})(?:\+[a-z0-9]+)?", version, re.ASCII)
    clauses = [re.fullmatch(rf"([<>]=?|[=!]=)({_PLAIN})", clause, re.ASCII) for clause in specifier.split(",")]
    if plain and all(clauses):  # as nearly all are; importing `packaging` takes a tenth of a whole check
        return all(_COMPARISONS[one[1]](_padded(plain[1]), _padded(one[2])) for one in clauses if one)
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

    try:
        wanted, installed = SpecifierSet(specifier), Version(version)
    except ValueError:
        return None
    return wanted.contains(installed, prereleases=True) or wanted.contains(installed.base_version)


def _padded(version: str) -> tuple[int, ...]:
    return (*release(version), 0, 0, 0)[:4]
