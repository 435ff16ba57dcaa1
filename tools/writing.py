"""Writing a table in the form that `preflight.sizing.model.tables` reads."""

import json
import os
from collections.abc import Mapping
from typing import Any

from preflight.sizing.model import tables


def read_table(table: str) -> dict[str, Any]:
    """Read a whole table; an empty one where there is no file yet."""
    if not os.path.exists(tables.path_of(table)):
        return {}
    with open(tables.path_of(table), encoding="utf-8") as file:
        return dict(json.load(file))


def write_table(table: str, entries: Mapping[str, Any]) -> None:
    """Replace a table, one entry to a line."""
    lines = [f"{json.dumps(key)}: {json.dumps(entries[key], separators=(',', ':'))}" for key in sorted(entries)]
    path = tables.path_of(table)
    with open(f"{path}.part", "w", encoding="utf-8") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
    os.replace(f"{path}.part", path)
