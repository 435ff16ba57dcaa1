"""The tensors in a file that `torch.save` wrote, as a zip archive or in the format before torch 1.6."""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from preflight.records.units import DTYPE_BYTES
from preflight.sizing.model.pickles import MAX_NAME_LENGTH, MAX_OPCODES, MAX_PICKLE_BYTES, Pickled, outline
from preflight.sizing.model.tensors import Contents, Tensor, count_values, is_count

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
MAX_UNSAFE_NAMES = 5

_STORAGE_DTYPES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_STORAGE_DTYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
# What `torch.load(weights_only=True)` allows, or allows once the module that registers it has been imported.
_SAFE_TO_LOAD = (
    r"torch\.\w+|torch\.(?:_utils|_tensor|storage|serialization|nn\.parameter|cuda|sparse|nested|distributed)\..*"
    r"|torchao\..*|collections\.(?:OrderedDict|Counter)|_codecs\.encode|(?:builtins|__builtin__)\.(?:set|bytearray|complex)"
)
_REBUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")


def read_torch(file: BinaryIO, size: int) -> Contents:
    """List the tensors of an open file. Raises ValueError with what is wrong."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    imports: dict[str, None] = {}
    root = _zipped(file, imports) if is_zip else _legacy(file, imports)
    storages: dict[str, int] = {}
    tensors: dict[tuple[str, int, int], Tensor] = {}
    for name, call in _calls(root):
        key, dtype, length = _storage(call.arguments)
        offset, values = call.arguments[1], count_values(call.arguments[2])
        storages[key] = length * DTYPE_BYTES[dtype or "uint8"]
        tensors.setdefault((key, offset, values), Tensor(name, min(values, length), dtype))  # `expand` repeats values
    if sum(storages.values()) > size:  # torch never compresses tensors
        raise ValueError("it is shorter than its index of tensors says")
    unsafe = [name for name in imports if name.isprintable() and not re.fullmatch(_SAFE_TO_LOAD, name)]
    return Contents("torch", sum(storages.values()), list(tensors.values()), tuple(unsafe[:MAX_UNSAFE_NAMES]))


class _ShortReads(io.BufferedReader):
    """zipfile reads as much as an archive claims that its directory takes."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_PICKLE_BYTES:
            raise zipfile.BadZipFile
        return super().read(size)


def _zipped(file: BinaryIO, imports: dict[str, None]) -> Any:
    try:
        with _ShortReads(io.FileIO(file.fileno(), closefd=False)) as bounded, zipfile.ZipFile(bounded) as archive:
            names = [name for name in archive.namelist() if name.count("/") == 1 and name.endswith("/data.pkl")]
            if not names:
                raise ValueError("it is a zip archive that torch did not write")
            if archive.getinfo(names[0]).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile
            with archive.open(names[0]) as member:
                stream: Any = member
                return outline(io.BufferedReader(stream), imports)
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, OverflowError, UnicodeError):
        raise ValueError("the archive is cut short or damaged") from None


def _legacy(file: BinaryIO, imports: dict[str, None]) -> Any:
    if outline(file) != LEGACY_MAGIC:
        raise ValueError("it is a pickle that torch did not write")
    outline(file)  # the format's version
    outline(file)  # the byte order and type sizes
    return outline(file, imports)


def _calls(root: Any) -> Iterator[tuple[str, Pickled]]:
    """Each call that rebuilds a tensor, with the keys that lead to it. A pickle may hold cycles."""
    pending, seen, budget = [("", root)], set(), MAX_OPCODES
    while pending:
        name, value = pending.pop()
        if not isinstance(value, Pickled | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, tuple):
            children = [(None, member) for member in value]
        elif value.name in _REBUILDERS and value.arguments:
            yield name, value
            continue
        else:
            children = [(None, value.arguments), *value.children]
        budget -= len(children)
        if budget < 0:
            raise ValueError("its index of tensors is too large")
        for key, child in reversed(children):
            longer = isinstance(key, str) and len(name) + len(key) < MAX_NAME_LENGTH
            pending.append((f"{name}.{key}".lstrip(".") if longer else name, child))


def _storage(arguments: tuple[Any, ...]) -> tuple[str, str | None, int]:
    """The key, type and length of the storage that a tensor views."""
    match arguments:
        case (Pickled(arguments=("storage", Pickled(name=kind), str(key), _, length, *_)), offset, _, *_):
            if is_count(length) and is_count(offset):
                return key, _STORAGE_DTYPES.get(kind.removesuffix("Storage")), length
    raise ValueError("its index of tensors is damaged")
