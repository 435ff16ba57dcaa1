"""The tables that ship beside this file: JSON objects with one entry to a line, so that one can be read alone."""

import json
import os
from functools import cache
from typing import Any


def path_of(table: str) -> str:
    """Give the file of a table."""
    return os.path.join(os.path.dirname(__file__), f"{table}.json")


@cache
def _lines(table: str) -> dict[str, str]:
    with open(path_of(table), encoding="utf-8") as file:
        entries = (line.strip().removesuffix(",").partition('": ') for line in file)
        return {key[1:]: value for key, _, value in entries if value}


def keys(table: str) -> list[str]:
    """List a table's keys, and parse none of its entries."""
    return list(_lines(table))


def keys_holding(table: str, text: str) -> list[str]:
    """List the entries whose JSON holds this text."""
    return [key for key, line in _lines(table).items() if text in line]


def entry(table: str, key: Any) -> Any:
    """Parse one entry. None where there is none."""
    line = _lines(table).get(key) if isinstance(key, str) else None
    return json.loads(line) if line else None
