"""Arrow streams and files (Feather 2), from the headers of their record batches.

pyarrow only tells the size of a batch by loading it, and one batch may be the whole dataset.
The layout is that of Arrow's `format/Message.fbs`.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from preflight.records.units import MiB
from preflight.sizing.dataset.formats import TABLE_HIGH, TABLE_LOW, Piece, Position

MAX_MESSAGES = 256  # they can only be read in order; the rest of the file is taken to be alike
MAX_BUFFERS = 4096
MAX_HEADER_BYTES = 4 * MiB
MAX_COMPRESSION = 2**16  # Zstandard's best is about 32,000

_FILE_MAGIC, _CONTINUATION = b"ARROW1\0\0", -1
_SCHEMA, _DICTIONARY, _RECORDS = 1, 2, 3
_KIND, _HEADER, _BODY_LENGTH = 1, 2, 3  # the fields of a Message
_DATA = 1  # of a DictionaryBatch
_ROWS, _BUFFERS, _COMPRESSION = 0, 2, 3  # of a RecordBatch


class _Table(NamedTuple):
    """A FlatBuffers table."""

    data: bytes
    start: int

    def _at(self, place: int, code: str) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, place)[0])

    def place(self, field: int) -> int:
        """0 where the field is absent."""
        index, slot = self.start - self._at(self.start, "i"), 4 + 2 * field
        offset = self._at(index + slot, "H") if slot < self._at(index, "H") else 0
        return offset and self.start + offset

    def number(self, field: int, code: str) -> int:
        return self._at(place, code) if (place := self.place(field)) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self.data, self.place(field) + self.number(field, "I"))

    def pairs(self, field: int) -> list[tuple[int, int]]:
        start = self.table(field).start
        return list(struct.iter_unpack("<QQ", self.data[start + 4 : start + 4 + 16 * self._at(start, "I")]))


def read_arrow(position: Position) -> Piece:
    """Size an Arrow file or stream from the headers of its batches."""
    rows = size = buffers = start = end = 0
    try:
        for message, body, end in _messages(position):
            kind, header = message.number(_KIND, "B"), message.table(_HEADER)
            if kind == _SCHEMA:
                start = end
            elif kind in (_DICTIONARY, _RECORDS):
                batch = header if kind == _RECORDS else header.table(_DATA)
                rows += batch.number(_ROWS, "Q") if kind == _RECORDS else 0
                size += _loaded_bytes(batch, position.file, body, end)
                buffers += len(batch.pairs(_BUFFERS))
            if rows and buffers > MAX_BUFFERS:
                break
        is_whole = _header_length(position.file, end) == 0
    except struct.error:
        raise ValueError("it is damaged or cut short") from None
    if not start:
        raise ValueError("not an Arrow file")
    scale = 1 if is_whole else (position.size - start) / max(1, end - start)
    if max(rows, size) * scale > position.size * MAX_COMPRESSION:
        raise ValueError("its header claims more than the file can hold")
    return Piece(
        position.size, rows * scale, size * scale, low=size * scale * TABLE_LOW, high=size * scale * TABLE_HIGH
    )


def _header_length(file: BinaryIO, start: int) -> int:
    """0 at the end of the stream."""
    file.seek(start)
    length = int.from_bytes(file.read(4), "little", signed=True)
    return int.from_bytes(file.read(4), "little", signed=True) if length == _CONTINUATION else length


def _messages(position: Position) -> Iterator[tuple[_Table, int, int]]:
    """Each message, and where its body starts and ends."""
    head = position.file.read(64)  # some writers pad the magic to 64 bytes
    end = (len(head) - len(head[8:].lstrip(b"\0"))) // 8 * 8 if head.startswith(_FILE_MAGIC) else 0
    for _ in range(MAX_MESSAGES):
        length = _header_length(position.file, end)
        if not length:
            return
        if not 0 < length <= MAX_HEADER_BYTES:
            raise ValueError("not an Arrow file")
        data = position.file.read(length)
        message, body = _Table(data, int.from_bytes(data[:4], "little")), position.file.tell()
        end = body + message.number(_BODY_LENGTH, "Q")
        if end > position.size:
            raise ValueError("it is shorter than its header says")
        yield message, body, end


def _loaded_bytes(batch: _Table, file: BinaryIO, body: int, end: int) -> int:
    """A compressed buffer starts with its real length, or with -1 if it was left as it is."""
    if not batch.place(_COMPRESSION):
        return end - body
    size = 0
    for offset, length in batch.pairs(_BUFFERS):
        if body + offset + length > end:
            raise ValueError("it is shorter than its header says")
        if length:
            file.seek(body + offset)
            size += max(length - 8, int.from_bytes(file.read(8), "little", signed=True))
    return size
