"""Formats with a record on each line: JSONL, CSV and plain text."""

import csv
import json
from typing import Any

from preflight.records.units import KiB, size_text
from preflight.sizing.dataset.excerpts import MAX_RECORD_BYTES, TextFile
from preflight.sizing.dataset.formats import Piece, Position
from preflight.sizing.dataset.objects import OBJECTS_HIGH, allocated, measure, width_of

HEADER_BYTES = 16 * KiB
MAX_SKIPPED_LINES = 32
PACKED_NUMBER_BYTES = 4  # float32


def parse_json(text: str) -> Any:
    """Parse one record. Raises ValueError with what is wrong."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise ValueError("not valid JSON") from None


def read_jsonl(position: Position) -> Piece:
    """Size an excerpt as a list of parsed lines."""
    text, length, is_whole = TextFile(position).lines()
    if not is_whole:
        raise ValueError(f"a line is longer than {size_text(MAX_RECORD_BYTES)}")
    lines = [line for line in text.split("\n") if line.strip()]
    if len(lines) > 1 and not text.endswith("\n") and not lines[-1].rstrip().endswith(("}", "]", '"')):
        lines.pop()  # the file was cut short, or is still being written
    return measure(map(parse_json, lines), length)


def read_text(position: Position) -> Piece:
    """Size an excerpt as a list of lines, or as one string where the file is one sample."""
    text, length, is_whole = TextFile(position).lines()
    lines = measure(text.splitlines(keepends=True), length)
    one_string = len(text) * width_of(text)
    piece = lines._replace(low=min(lines.low, len(text)), high=max(lines.high, one_string * OBJECTS_HIGH))
    if position.is_sample:
        whole = measure([text], length)
        return piece._replace(samples=length / position.size, ram=whole.ram, touched=whole.touched)
    return piece if is_whole else piece._replace(samples=length / position.size)


def read_csv(position: Position) -> Piece:
    """Size rows as `csv.reader` gives them. A data frame packs them, and `DictReader` adds a dict to each."""
    file = TextFile(position)
    head = file.between(0, HEADER_BYTES).splitlines(keepends=True)[:MAX_SKIPPED_LINES]
    delimiter = max(",\t;|", key=lambda mark: (_columns(head[:1], mark) > 1, _columns(head, mark)))
    text, length, _ = file.lines()
    lines = text.splitlines(keepends=True) if "\n" not in text else [f"{line}\n" for line in text.split("\n")]
    skipped = 0 if file.is_small else _first_row(lines, delimiter, _columns(head[:1], delimiter))
    rows = _rows(lines[skipped:], delimiter)
    piece = measure(rows, max(1, length - file.length("".join(lines[:skipped]))))
    cells = [cell for row in rows for cell in row]
    words = [cell for cell in cells if not _is_number(cell)]
    numbers, letters = len(cells) - len(words), sum(map(len, words))
    dicts = sum(allocated(dict.fromkeys(map(str, range(len(row))))) for row in rows[:1]) * len(rows)
    return piece._replace(
        low=min(piece.low, numbers * PACKED_NUMBER_BYTES + letters),
        high=piece.high + dicts,
        values=numbers if numbers > letters else 0,
    )


def _rows(lines: list[str], delimiter: str) -> list[list[str]]:
    try:
        return [row for row in csv.reader(lines, delimiter=delimiter) if row]
    except csv.Error:  # a cell beyond the module's limit, which is not ours to change
        return [line.split(delimiter) for line in lines]


def _columns(lines: list[str], delimiter: str) -> int:
    """In the median row."""
    widths = sorted(map(len, _rows(lines, delimiter)))
    return widths[len(widths) // 2] if widths else 0


def _first_row(lines: list[str], delimiter: str, columns: int) -> int:
    """An excerpt may begin inside a quoted cell of several lines. Its last row may be cut short for the same reason."""
    for start in range(min(len(lines), MAX_SKIPPED_LINES)):
        rows = _rows(lines[start:], delimiter)
        if rows and all(len(row) == columns for row in rows[:-1] or rows):
            return start
    return 0


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
