"""A log of any size and encoding, as blocks of plain UTF-8 of a bounded size."""

import codecs
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import BinaryIO

from preflight.inputs.files import encoding_of
from preflight.records.units import KiB

BLOCK_BYTES = 256 * KiB
END_BYTES = 32 * KiB  # of a longer line, at least this much is read at each end
EXCERPT_BYTES = 2 * KiB
MOST_EXCERPTS = 32  # from the middle of one line

_FAILURE_WORDS = (b"Traceback", b"Error", b"error:", b"Killed", b"exitcode", b"dumped", b"of memory", b"CANCELLED")
_GZIP_MAGIC = b"\x1f\x8b\x08"
_TERMINAL_CODES = re.compile(
    rb"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B|[78M=>])"
)


def read_blocks(stream: BinaryIO) -> Iterator[bytes]:
    """Cut a log at line ends. Of a line that is longer than a block, give both ends and what looks like a failure."""
    rest = b""
    excerpts_left: int | None = None  # None outside such a line
    for chunk in _as_utf8(_unzipped(iter(lambda: stream.read(BLOCK_BYTES), b""))):
        data = rest + chunk
        if end := max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1:  # a last CR may be half of a CRLF
            yield _plain(data[:end])
            excerpts_left = None
        elif len(data) > BLOCK_BYTES:
            start, end = 0, len(data) - END_BYTES
            if excerpts_left is None:
                yield _plain(data[: END_BYTES + EXCERPT_BYTES])
                start, excerpts_left = END_BYTES, MOST_EXCERPTS
            for excerpt in islice(_excerpts(data, start, end + EXCERPT_BYTES), excerpts_left):
                yield _plain(excerpt)
                excerpts_left -= 1
        rest = data[end:]
    if rest:
        yield _plain(rest)


def _excerpts(data: bytes, start: int, end: int) -> Iterator[bytes]:
    """A plain search for a few words is a hundred times faster than reading."""
    while found := [at for word in _FAILURE_WORDS if (at := data.find(word, start, end)) >= 0]:
        start = min(found) + EXCERPT_BYTES // 2
        yield data[max(start - EXCERPT_BYTES, 0) : start + EXCERPT_BYTES // 2]


def _plain(block: bytes) -> bytes:
    if b"\x1b" in block:
        block = _TERMINAL_CODES.sub(b"", block)
    if b"\0" in block:  # a crashed NFS client leaves runs of them, and `>>` in PowerShell appends UTF-16
        block = block.replace(b"\0", b"")
    return block


def _unzipped(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(chunks, b"")
    if not first.startswith(_GZIP_MAGIC):
        yield from chain([first], chunks)
        return
    unzip = zlib.decompressobj(zlib.MAX_WBITS | 16)
    for data in chain([first], chunks):
        while data:
            yield unzip.decompress(data, BLOCK_BYTES)
            data = unzip.unconsumed_tail
            if unzip.eof:  # `cat` joins several into one file
                data, unzip = unzip.unused_data.lstrip(b"\0"), zlib.decompressobj(zlib.MAX_WBITS | 16)
    yield unzip.flush()


def _as_utf8(chunks: Iterator[bytes]) -> Iterable[bytes]:
    first = next(chunks, b"")
    encoding = encoding_of(first)
    if encoding.endswith(("-le", "-be")) and first[:64].count(0) < len(first[:64]) // 4:
        encoding = "utf-8"  # a stray zero byte, and not UTF-16
    if encoding.startswith("utf-8"):
        return chain([first.removeprefix(codecs.BOM_UTF8)], chunks)
    return (text.encode(errors="replace") for text in codecs.iterdecode(chain([first], chunks), encoding, "replace"))
