"""Reading text from the middle of a file, however it is encoded."""

import codecs

from preflight.inputs.files import encoding_of
from preflight.records.units import KiB, MiB
from preflight.sizing.dataset.formats import Position

WHOLE_BYTES = 256 * KiB  # a file up to this size is parsed whole
EXCERPT_BYTES = 4 * KiB
MAX_RECORD_BYTES = 4 * MiB
GROWTH = 4


class TextFile:
    """A text file. Offsets and lengths are in bytes."""

    def __init__(self, position: Position) -> None:
        self.file, self.size = position.file, position.size
        self.offset = position.offset - position.offset % 4  # on a character, in UTF-16 and UTF-32
        self.is_small = position.size <= WHOLE_BYTES
        start = self._bytes(0, 4)
        self.encoding = encoding_of(start).removesuffix("-sig")
        if self.encoding in ("utf-16", "utf-32"):
            self.encoding += "-le" if start.startswith(codecs.BOM_UTF16_LE) else "-be"

    def _bytes(self, start: int, end: int) -> bytes:
        self.file.seek(start)
        return self.file.read(end - start)

    def between(self, start: int, end: int) -> str:
        """Decode the text between two offsets."""
        text = self._bytes(max(start, 0), end).decode(self.encoding, errors="ignore").removeprefix("\ufeff")
        if "\0" in text:
            raise ValueError("not a text file")
        return text

    def length(self, text: str) -> int:
        """Count the bytes that a text takes in this file."""
        return len(text.encode(self.encoding))

    def lines(self) -> tuple[str, int, bool]:
        """Read the lines from the one that holds the offset, with their length and whether they are whole.

        A long line is more likely to be hit, in proportion to its share of the file, which keeps the sample fair.
        """
        if self.is_small:
            return self.between(0, self.size), self.size, True
        reach = EXCERPT_BYTES
        while True:
            before = self.between(self.offset - reach, self.offset)
            after = self.between(self.offset, self.offset + reach)
            is_at_end = self.offset + reach >= self.size
            end = after.rfind("\n", 0, EXCERPT_BYTES) + 1 or after.find("\n") + 1 or (len(after) if is_at_end else 0)
            is_whole = bool(end) and ("\n" in before or self.offset <= reach)
            if is_whole or reach >= MAX_RECORD_BYTES:
                text = before[before.rfind("\n") + 1 :] + after[: end or None]
                return text, max(1, self.length(text)), is_whole
            reach *= GROWTH
