"""The tables that ship beside this file: JSON objects with one entry to a line, so that one can be read alone."""

import json
import os
import re
from functools import cache
from typing import Any


def path_of(table: str) -> str:
    """Give the file of a table."""
    return os.path.join(os.path.dirname(__file__), f"{table}.json")


@cache
def _text(table: str) -> str:
    with open(path_of(table), encoding="utf-8") as file:
        return file.read()


@cache
def keys(table: str) -> list[str]:
    """List a table's keys, and parse none of its entries."""
    return re.findall(r'\n"([^"]+)": ', _text(table))


def keys_holding(table: str, text: str) -> list[str]:
    """List the entries whose JSON holds this text."""
    return [line.split('"')[1] for line in _text(table).splitlines() if text in line]


def entry(table: str, key: Any) -> Any:
    """Parse one entry. None where there is none."""
    if not isinstance(key, str):
        return None
    text, start = _text(table), f"\n{json.dumps(key)}: "
    at = text.find(start)
    return json.JSONDecoder().raw_decode(text, at + len(start))[0] if at >= 0 else None
