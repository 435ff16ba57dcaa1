"""A page of terminal output in the product's one style. Text is never markup here, whoever wrote it.

rich measures and colours the text. Its Console and Table are not used: they would add a third to a check's run time.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import TextIO

from rich.cells import cell_len, chop_cells

from preflight.records.result import Fix, Status
from preflight.render.stream import is_unicode, printable, write_raw

DEFAULT_WIDTH, LEAST_WIDTH, MOST_WIDTH = 80, 50, 120
LONGEST_PATH = 1024
GAP, NARROWEST_COLUMN = 2, 12
STATUS_STYLES: dict[Status, str] = {"pass": "green", "warn": "bold yellow", "fail": "bold red", "skip": "dim"}

_WORD = r" *(?:(?:GPU|rank|node) (?=\d))?[^ ]+(?: [KMGT]iB[^ ]*|(?<=\d) × \d[\d,]*(?![^ ])|(?<=\d) s\b[^ ]*)?"

Part = str | tuple[str, str]  # text, or text and its style


def badge(status: Status) -> Part:
    """Return a status in capitals, with its colour."""
    return status.upper(), STATUS_STYLES[status]


class Page:
    """Collects lines, and writes them at once when the `with` block ends."""

    def __init__(self, stream: TextIO) -> None:
        self.unicode = is_unicode(stream)
        self._stream = stream
        self._width = _width(stream)
        self._coloured = _wants_colour(stream)
        self._lines: list[str] = []

    def __enter__(self) -> "Page":
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        if error_type is None:
            write_raw(self._stream, "".join(f"{line.rstrip(' ')}\n" for line in self._lines))

    def _split(self, part: Part) -> tuple[str, str]:
        text, style = (part, "") if isinstance(part, str) else part
        return printable(text, self._stream), style

    def _painted(self, text: str, style: str) -> str:
        if not (self._coloured and style):
            return text
        from rich.style import Style

        return Style.parse(style).render(text)

    def line(self, *parts: Part) -> None:
        """Never wrapped by us, so that it can be copied. With no parts, an empty line."""
        self._lines.append("".join(self._painted(*self._split(part)) for part in parts))

    def paragraph(self, text: Part, indent: int = 0) -> None:
        """Add text that wraps."""
        self.grid([[text]], indent)

    def grid(self, rows: Iterable[Sequence[Part]], indent: int = 0, right: Sequence[int] = ()) -> None:
        """Aligned columns, in which long text wraps. `right` numbers those that align to the right."""
        cells = [[self._split(cell) for cell in row] for row in rows]
        widths = _column_widths([[text for text, _ in row] for row in cells], self._width - indent)
        if len(widths) - 1 in right:  # it would otherwise stand at the page's edge, far from the rest
            widths[-1] = min(widths[-1], max(cell_len(row[-1][0]) for row in cells))
        for row in cells:
            wrapped = [_wrapped(text, width) for (text, _), width in zip(row, widths, strict=True)]
            if len(row) > 2 and cell_len(wrapped[-1][0]) > widths[-1]:  # a long path needs a line of its own
                wrapped[-1].insert(0, "")
            for pieces in zip_longest(*wrapped, fillvalue=""):
                self._grid_line(pieces, [style for _, style in row], widths, indent, right)

    def _grid_line(
        self, pieces: Sequence[str], styles: Sequence[str], widths: Sequence[int], indent: int, right: Sequence[int]
    ) -> None:
        columns = []
        for number, piece in enumerate(pieces):
            text, padding = self._painted(piece, styles[number]), " " * (widths[number] - cell_len(piece))
            columns.append(padding + text if number in right else text + padding)
        line = " " * indent + (" " * GAP).join(columns)
        words = [piece for piece in pieces if piece]
        if len(words) == 1:  # a path that is wider than its column moves left, as far as it must
            excess = len(line) - len(line.lstrip(" ")) + cell_len(words[0]) - self._width
            line = line[max(0, min(excess, len(line) - len(line.lstrip(" ")) - indent)) :]
        self._lines.append(line)

    def fixes(self, fixes: Iterable[Fix], indent: int = 2) -> None:
        """Add fixes that are alternatives, each with its lines to paste."""
        for number, fix in enumerate(fixes):
            self.grid([[("fix" if number == 0 else " or", "bold cyan"), fix.text]], indent)
            for line in fix.paste.splitlines():
                self.line(" " * (indent + 7), (line, "cyan"))


def _column_widths(rows: Sequence[Sequence[str]], room: int) -> list[int]:
    """The last column takes what the others leave. Where that is too little, the widest gives way."""
    widths = [max(1, *map(cell_len, column)) for column in zip(*rows, strict=True)]
    if not widths:
        return []
    room -= GAP * (len(widths) - 1)
    least_last = min(widths.pop(), max(room // 3, NARROWEST_COLUMN))
    while widths and sum(widths) + least_last > room and max(widths) > NARROWEST_COLUMN:
        widths[widths.index(max(widths))] = min(max(widths) - 1, room)
    return [*widths, max(room - sum(widths), least_last)]


def _wrapped(text: str, width: int) -> list[str]:
    """Breaks at spaces, but never inside `90.9 GiB`, `120 s` or `GPU 0`. A long word is folded; a path never is."""
    if cell_len(text) <= width and text.isprintable():
        return [text]
    lines = []
    for paragraph in text.expandtabs().split("\n"):
        line = ""
        for word in re.findall(_WORD, paragraph):
            if line and cell_len(line + word) > width:
                lines.append(line)
                line, word = "", word.lstrip(" ")
            line += word
            if cell_len(word) > width and not _is_path(word):
                *whole_lines, line = _folded(line, width)
                lines += whole_lines
        lines.append(line)
    return lines


def _folded(word: str, width: int) -> list[str]:
    """Cut a word that is too wide, after a dot or an underscore where it has one."""
    lines = [""]
    for part in re.findall(r"[^._]*[._]*", word):
        if cell_len(lines[-1] + part) <= width:
            lines[-1] += part
        else:
            lines += chop_cells(part, width)
    return [line for line in lines if line]


def _is_path(word: str) -> bool:
    return len(word) <= LONGEST_PATH and ("/" in word or "\\" in word)


def _wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return os.environ.get("FORCE_COLOR", "0") not in ("", "0") or (stream is not None and stream.isatty())


def _width(stream: TextIO) -> int:
    width = DEFAULT_WIDTH
    with suppress(OSError, ValueError, AttributeError):
        width = os.get_terminal_size(stream.fileno()).columns or width
    with suppress(ValueError):
        width = int(os.environ.get("COLUMNS", "")) or width
    return max(LEAST_WIDTH, min(width, MOST_WIDTH))
