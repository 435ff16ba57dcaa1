"""Finding the few lines of a log that are worth reading, without a step of Python for each of the others.

Lines that differ only in their numbers, hashes and bars have one shape. A block has few shapes, so the words that
begin our patterns are looked for in those alone.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, count

from preflight.records.explanation import Line

MOST_ALIKE = 24  # of the lines of one shape in a block, this many are read from each end

_VARYING = b"0123456789abcdef" + bytes(range(128, 256))
_EXIT_CODE = re.compile(rb"ode\W{1,6}\d{1,3}\b")  # the one number that makes lines of a shape differ
_CR_TO_LF = bytes.maketrans(b"\r", b"\n")


def _shape(text: bytes) -> bytes:
    return text.translate(_CR_TO_LF, _VARYING)


def _opening_words(pattern: str) -> bytes:
    words = re.match(r"(?:(?:[^\\()\[\].*+?{}|^$]|\\\W)(?![?*{]))+", pattern)
    assert words, f"{pattern} must begin with plain text"
    return re.sub(r"\\(.)", r"\1", words[0]).encode()


class LineFilter:
    """Picks the lines that may match one of the patterns, and keeps the others at hand for a look back."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.wants_next = False  # set it to be given the next line, whatever it holds
        self.line_count = 0
        self._needles: dict[bytes, list[int]] = defaultdict(list)
        for number, pattern in enumerate(patterns):
            self._needles[_shape(_opening_words(pattern))].append(number)
        self._earlier: list[bytes] = []  # those of the block before that were not taken
        self._lines: list[bytes] = []
        self._start = self._end = 0  # the lines not yet taken; the one at `_end` was the last given out
        self._number = 1  # of that line

    def select(self, blocks: Iterable[bytes]) -> Iterator[tuple[Line, list[int]]]:
        """Yield each line that may match, with the numbers of those patterns. A lone CR ends a line too."""
        for block in filter(None, blocks):
            self._earlier = self._lines[self._start :]
            self._lines, self._start, self._end = block.splitlines(keepends=True), 0, 0
            wanted = self._wanted(block)
            for index in self._indexes(sorted(wanted)):
                self._advance(index)
                yield Line(self._number, _decoded(self._lines[index])), wanted.get(index, [])
            self._advance(len(self._lines))
            self.line_count = self._number - block.endswith(b"\n")

    def take_earlier(self) -> Iterator[Line]:
        """Return the lines before the current one, latest first, back to the last call or the block before."""
        within_block = map(self._lines.__getitem__, range(self._end - 1, self._start - 1, -1))
        lines = chain(within_block, reversed(self._earlier))
        self._earlier, self._start = [], self._end + 1
        return _numbered_backwards(lines, self._number)

    def _advance(self, index: int) -> None:
        self._number += b"".join(self._lines[self._end : index]).count(b"\n")
        self._end = index

    def _indexes(self, wanted: Sequence[int]) -> Iterator[int]:
        index = 0
        for stop in (*wanted, len(self._lines)):
            while self.wants_next and index < stop:
                yield index
                index += 1
            if stop < len(self._lines):
                yield stop
            index = stop + 1

    def _wanted(self, block: bytes) -> dict[int, list[int]]:
        shapes = _shape(block.replace(b"\r\n", b"\n")).split(b"\n")
        distinct = b"\n".join(set(shapes)) + b"\n"
        patterns: dict[bytes, list[int]] = defaultdict(list)
        words = b" ".join(set(distinct.split()))  # shorter still, where the lines are long or are prose
        for needle, numbers in self._needles.items():
            if max(needle.split(), key=len) not in words:
                continue
            end = 0
            while (found := distinct.find(needle, end)) >= 0:
                end = distinct.index(b"\n", found)
                patterns[distinct[distinct.rfind(b"\n", 0, found) + 1 : end]] += numbers
        alike = defaultdict(list)
        for index in compress(count(), map(patterns.__contains__, shapes)) if patterns else ():
            code = _EXIT_CODE.search(self._lines[index])
            alike[shapes[index], code and code[0]].append(index)
        return {
            index: patterns[shape]
            for (shape, _), indexes in alike.items()
            for index in (*indexes[:MOST_ALIKE], *indexes[-MOST_ALIKE:])
        }


def _numbered_backwards(lines: Iterable[bytes], number: int) -> Iterator[Line]:
    for line in lines:
        number -= line.endswith(b"\n")
        yield Line(number, _decoded(line))


def _decoded(line: bytes) -> str:
    return line.rstrip().decode(errors="replace")
