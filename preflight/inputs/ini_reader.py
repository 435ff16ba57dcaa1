"""Files of `key = value` lines, as configargparse and configparser read them.

configparser itself refuses configargparse's: they have no section, and may leave out the value or the `=`.
"""

import re
from typing import Any

from preflight.inputs.yaml_reader import MAX_VALUES, Malformed

_SECTION = re.compile(r"\[([^\[\]]+)\]")
_SETTING = re.compile(r"-{0,2}(\w[\w./-]*)(?:\s*[=:]\s*|\s+|$)(.*)")


def read_ini(text: str) -> tuple[list[Any], list[str]]:
    """Return the file's one document, and the keys that it holds twice. Values stay text, as those of flags do."""
    document: dict[str, Any] = {}
    section, repeated = document, []
    for number, written in enumerate(text.splitlines(), 1):
        if number > MAX_VALUES:
            raise Malformed(f"more than {MAX_VALUES:,} lines")
        line = re.split(r"(?:^|\s)[#;]", written, maxsplit=1)[0].strip()
        if not line or line.startswith("---"):
            continue
        if header := _SECTION.fullmatch(line):
            section = document[header[1].strip()] = {}
        elif setting := _SETTING.fullmatch(line):
            if setting[1] in section:
                repeated.append(setting[1])
            section[setting[1]] = True if setting.end(1) == len(line) else _value(setting[2])
        else:
            raise Malformed(f"line {number} is not `key = value`")
    return [document], repeated


def _value(written: str) -> Any:
    if written.startswith("[") and written.endswith("]"):
        return [item.strip().strip("'\"") for item in written[1:-1].split(",") if item.strip()]
    return written.strip("'\"")
