"""A log of any size and encoding, as blocks of plain UTF-8 of a bounded size."""

import codecs
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import BinaryIO

from preflight.inputs.files import encoding_of
from preflight.records.units import KiB

BLOCK_BYTES = 256 * KiB
OVERLAP_BYTES = KiB  # a line longer than a block is cut, and a message across the cut must be whole on one side

_GZIP_MAGIC = b"\x1f\x8b\x08"
_TERMINAL_CODES = re.compile(
    rb"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B|[78M=>])"
)


def read_blocks(stream: BinaryIO) -> Iterator[bytes]:
    """Each ends with a line end, unless it is the last or a single line fills it."""
    rest = b""
    for chunk in _as_utf8(_unzipped(iter(lambda: stream.read(BLOCK_BYTES), b""))):
        data = rest + chunk
        if end := max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1:  # a last CR may be half of a CRLF
            yield _plain(data[:end])
        elif len(data) > BLOCK_BYTES:
            end = len(data) - OVERLAP_BYTES
            yield _plain(data)
        rest = data[end:]
    if rest:
        yield _plain(rest)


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
