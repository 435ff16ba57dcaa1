"""NumPy's files, from their headers."""

import ast
import re
import warnings
from math import prod
from typing import IO, Any, NamedTuple

from preflight.records.units import DTYPE_BYTES, KiB
from preflight.sizing.dataset.formats import TENSOR_OVERHEAD_BYTES, Piece, Position

MAX_HEADER_BYTES = 64 * KiB
MAX_MEMBERS_READ = 32  # of an .npz; the rest are taken to be alike
MAX_DEFLATE_RATIO = 1032

_TYPE_NAMES = {"b": "bool", "i": "int", "u": "uint", "f": "float"}


class ArrayHeader(NamedTuple):
    """What a `.npy` header says."""

    shape: tuple[int, ...]
    item_bytes: int
    dtype: str | None  # None for text, records and complex numbers

    @property
    def size(self) -> int:
        """Its bytes."""
        return prod(self.shape) * self.item_bytes


def piece_of(arrays: list[ArrayHeader], position: Position, scale: float = 1.0) -> Piece:
    """Add arrays up. The first dimension of the largest counts the samples, unless the file is one sample."""
    largest = max(arrays, key=lambda array: array.size)
    size = sum(array.size for array in arrays) * scale
    return Piece(
        disk=position.size,
        samples=1 if position.is_sample or not largest.shape else largest.shape[0] * scale,
        ram=size,
        low=size,
        high=size + TENSOR_OVERHEAD_BYTES * len(arrays) * scale,
        values=sum(prod(array.shape) if array.dtype else array.size for array in arrays) * scale,
        dtype=largest.dtype or "uint8",
        row_shape=() if position.is_sample else largest.shape[1:],
    )


def read_npy(position: Position) -> Piece:
    """Size a `.npy` file from its header."""
    return piece_of([_read_header(position.file, position.size)], position)


def read_npz(position: Position) -> Piece:
    """Size a `.npz` archive from the headers of its largest arrays."""
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(position.file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            declared = sum(member.file_size for member in members)
            if not 0 < declared <= position.size * MAX_DEFLATE_RATIO:
                raise ValueError("it holds no arrays, or claims more than it can hold")
            largest = sorted(members, key=lambda member: -member.file_size)[:MAX_MEMBERS_READ]
            arrays = []
            for member in largest:
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("not compressed as NumPy does it")
                with archive.open(member) as file:
                    arrays.append(_read_header(file, member.file_size))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError):
        raise ValueError("not a whole .npz file") from None
    return piece_of(arrays, position, declared / sum(member.file_size for member in largest))


def _read_header(file: IO[bytes], size: int) -> ArrayHeader:
    magic = file.read(8)
    if len(magic) < 8 or not magic.startswith(b"\x93NUMPY"):
        raise ValueError("not an .npy file")
    length = int.from_bytes(file.read(2 if magic[6] == 1 else 4), "little")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stray backslashes in a damaged header
            header = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", file.read(min(length, MAX_HEADER_BYTES)).decode()))
        array = ArrayHeader(_shape(header["shape"]), _item_bytes(header["descr"]), _dtype(header["descr"]))
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        raise ValueError("its header is damaged") from None
    if array.item_bytes == 0 and "O" in str(header["descr"]):
        raise ValueError("it holds pickled objects, which are never loaded")
    if array.size > size - length:
        raise ValueError("it is shorter than its header says")
    return array if array.size else array._replace(shape=(0,))


def _shape(written: Any) -> tuple[int, ...]:
    if not all(isinstance(side, int) and side >= 0 for side in written):
        raise ValueError
    return tuple(written)


def _item_bytes(descr: Any) -> int:
    """0 where there are Python objects in it."""
    if isinstance(descr, list):
        fields = [_item_bytes(field[1]) * prod(_shape(field[2] if len(field) > 2 else ())) for field in descr]
        return sum(fields) if all(fields) else 0
    kind, size = descr[1], int(re.sub(r"\[.*", "", descr[2:]) or 0)
    if size < 0:
        raise ValueError
    return 0 if kind == "O" else size * 4 if kind == "U" else size


def _dtype(descr: Any) -> str | None:
    if not isinstance(descr, str) or descr[1] not in _TYPE_NAMES:
        return None
    name = "bool" if descr[1] == "b" else f"{_TYPE_NAMES[descr[1]]}{_item_bytes(descr) * 8}"
    return name if name in DTYPE_BYTES else None
