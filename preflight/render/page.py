"""A page of terminal output in the product's one style. Text is never markup here, whoever wrote it."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from io import StringIO
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from preflight.records.result import Fix, Status
from preflight.render.stream import is_unicode, printable, write_raw

DEFAULT_WIDTH, LEAST_WIDTH, MOST_WIDTH = 80, 50, 120
STATUS_STYLES: dict[Status, str] = {"pass": "green", "warn": "bold yellow", "fail": "bold red", "skip": "dim"}

# Stands in for the space in `90.9 GiB` while lines are wrapped. rich breaks at a no-break space too.
GLUE = "\ufdd0"

Part = str | tuple[str, str]  # text, or text and its style


def badge(status: Status) -> Part:
    return status.upper(), STATUS_STYLES[status]


class Page:
    """Collects lines, and writes them at once when the `with` block ends."""

    def __init__(self, stream: TextIO) -> None:
        self.unicode = is_unicode(stream)
        self._stream = stream
        self._buffer = StringIO()
        self._console = Console(
            file=self._buffer,
            width=_width(stream),
            height=25,
            color_system="standard" if _wants_colour(stream) else None,
            force_terminal=True,
            legacy_windows=False,
            markup=False,
            emoji=False,
            highlight=False,
        )

    def __enter__(self) -> "Page":
        return self

    def __exit__(self, error_type: object, *rest: object) -> None:
        if error_type is None:
            text = self._buffer.getvalue().replace(GLUE, " ")
            write_raw(self._stream, re.sub(r"(?<! ) +((?:\x1b\[0m)?)$", r"\1", text, flags=re.M))

    def _text(self, *parts: Part) -> Text:
        text = Text(overflow="fold")
        for part in parts:
            words, style = (part, "") if isinstance(part, str) else part
            text.append(re.sub(r"(?<=\d) (?=[KMGT]iB)", GLUE, printable(words, self._stream)), style)
        return text

    def line(self, *parts: Part) -> None:
        """Never wrapped by us, so that it can be copied. With no parts, an empty line."""
        self._console.print(self._text(*parts), soft_wrap=True)

    def paragraph(self, *parts: Part, indent: int = 0) -> None:
        for line in self._text(*parts).wrap(self._console, self._console.width - indent):
            self._console.print(Text(" " * indent) + line, soft_wrap=True)

    def grid(self, rows: Iterable[Sequence[Part]], indent: int = 0, right: Sequence[int] = ()) -> None:
        """Aligned columns. The last one wraps; `right` numbers those that align to the right."""
        cells = [[self._text(cell) for cell in row] for row in rows]
        if not cells:
            return
        table = Table.grid(padding=(0, 2, 0, 0))
        for number in range(len(cells[0])):
            is_last = number == len(cells[0]) - 1
            widest = max(row[number].cell_len for row in cells)
            width = None if is_last else min(widest, self._console.width * 2 // 5)
            table.add_column(justify="right" if number in right else "left", overflow="fold", width=width)
        for row in cells:
            table.add_row(*row)
        options = self._console.options.update_width(self._console.width - indent)
        for segments in self._console.render_lines(table, options, pad=False):
            line = Text.assemble(" " * indent, *((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            self._console.print(line, soft_wrap=True)

    def fixes(self, fixes: Iterable[Fix], indent: int = 2) -> None:
        for number, fix in enumerate(fixes):
            self.grid([[("fix" if number == 0 else " or", "bold cyan"), fix.text]], indent)
            for line in fix.paste.splitlines():
                self.line(" " * (indent + 7), (line, "cyan"))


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
