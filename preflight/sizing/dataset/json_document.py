"""One large JSON document, sampled by parsing the whole values that follow a place in it."""

import json
import re
from typing import Any

from preflight.records.units import KiB, size_text
from preflight.sizing.dataset.excerpts import GROWTH, MAX_RECORD_BYTES, TextFile
from preflight.sizing.dataset.formats import Piece, Position
from preflight.sizing.dataset.lines import parse_json, read_jsonl
from preflight.sizing.dataset.objects import measure, width_of

EXCERPT_BYTES = 16 * KiB
HEAD_BYTES = 64 * KiB
MAX_STEPS_INWARD = 8
# An excerpt passes over a record that is much longer than its neighbours, which the sampling error does not show.
EXCERPT_LOW = 0.8
EXCERPT_HIGH = 1.1

# Quotes inside a string are escaped, so these two only match outside one.
_OBJECT_START = re.compile(r'(?=\{\s{0,256}"[^"\\]{0,256}"\s{0,16}:)')
_NEXT_STRING = re.compile(r'(?<!\\)"\s{0,16}[,:\]][\s,\[\]]{0,256}(?=")')
_NEXT_VALUE = re.compile(r"[,\[]")
_BETWEEN_VALUES = re.compile(r"[\s,:\]}]*")
_DECODER = json.JSONDecoder(strict=False)


def read_json(position: Position) -> Piece:
    """Size a JSON document: whole if it is small, otherwise from an excerpt."""
    file = TextFile(position)
    head = file.between(0, HEAD_BYTES).lstrip()
    if re.match(r"[{\[][^\n]*[}\]][ \t\r]*\n\s*[{\[]", head):
        return read_jsonl(position)  # many tools write lines under this suffix
    if file.is_small:
        text = file.between(0, position.size)
        document = parse_json(text)
        piece = measure([document], position.size)
        return piece._replace(samples=1 if position.is_sample else _count(document), parse=len(text) * width_of(text))
    if not head.startswith(("[", "{")):
        raise ValueError("not valid JSON")
    reach = EXCERPT_BYTES
    while reach <= MAX_RECORD_BYTES:
        start = max(0, min(file.offset, (position.size - reach) // 4 * 4))
        text = file.between(start, start + reach)
        values, keys, covered = _run_of_values(text)
        if values and (len(covered) * GROWTH >= len(text) or reach * GROWTH > MAX_RECORD_BYTES):
            piece = measure(values, file.length(covered), shares_keys=True)
            return piece._replace(
                samples=piece.disk / position.size if position.is_sample else max(1, len(values) - keys),
                low=piece.low * EXCERPT_LOW,
                high=piece.high * EXCERPT_HIGH,
                parse=len(covered) * width_of(text),  # `json.load` holds the whole text while it parses
            )
        reach *= GROWTH
    raise ValueError(f"not valid JSON, or a value is longer than {size_text(MAX_RECORD_BYTES)}")


def _count(document: Any) -> int:
    """The records of a list, of a dict of records, or of a dict's longest list."""
    if isinstance(document, dict):
        return max([len(document), *(len(value) for value in document.values() if isinstance(value, list))])
    return len(document) if isinstance(document, list) else 1


def _run_of_values(text: str) -> tuple[list[Any], int, str]:
    """The outermost run of whole values in text cut from anywhere, how many of them are keys, and their text."""
    found = _OBJECT_START.search(text) or (_NEXT_STRING if '"' in text else _NEXT_VALUE).search(text)
    if found is None:
        return [], 0, ""
    values: list[Any] = []
    at = start = end = found.end()
    keys = steps_inward = 0
    while True:
        between = _BETWEEN_VALUES.match(text, at)
        marks, value_start = (between[0], between.end()) if between else ("", at)
        try:
            value, at = _DECODER.raw_decode(text, value_start)
        except (ValueError, RecursionError):
            is_container = text[value_start : value_start + 1] in ("[", "{")
            if values or not is_container or steps_inward == MAX_STEPS_INWARD:
                return values, keys, text[start:end]
            at = start = value_start + 1
            steps_inward += 1
            continue
        if ("]" in marks or "}" in marks) and (end - start) * 2 < len(text):  # those so far were parts of a record
            values, keys, start = [], 0, value_start
        keys += ":" in marks
        values.append(value)
        end = at
