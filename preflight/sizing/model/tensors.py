"""The tensors in one weights file, from its header alone."""

import json
import math
import os
from typing import Any, BinaryIO, NamedTuple

from preflight.inputs.files import open_regular, reason
from preflight.records.units import DTYPE_BYTES, MiB
from preflight.sizing.model.shape import Unsized

MAX_HEADER_BYTES = 32 * MiB  # a header takes about 130 bytes a tensor
MAX_RANK = 64

_SAFETENSORS_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_SAFETENSORS_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_SAFETENSORS_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}


class Tensor(NamedTuple):
    name: str  # the keys that lead to it, joined by dots
    values: int
    dtype: str | None  # None for types of 8 bits or fewer that we have no name for


class Contents(NamedTuple):
    format: str
    total_bytes: int
    tensors: list[Tensor]  # tied ones once


def read_contents(path: str) -> Contents:
    """The format is told by the content: people rename files."""
    try:
        with open_regular(path) as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(32)
            file.seek(0)
            if start.startswith(b"version https://git-lfs"):
                raise Unsized(f"{path} is a Git LFS pointer, not the weights", "run `git lfs pull` in its folder")
            if start[8:9] == b"{":
                return _read_safetensors(file, size)
            if start.startswith((b"PK\x03\x04", b"\x80")):
                from preflight.sizing.model.torch_file import read_torch

                return read_torch(file, size)
    except (OSError, ValueError) as error:
        raise Unsized(f"{path} cannot be sized: {reason(error)}") from None
    raise Unsized(f"{path} is neither a safetensors nor a torch file", "check the path, or set model.params")


def count_values(shape: Any) -> int:
    if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK or not all(is_count(side) for side in shape):
        raise ValueError("a tensor has an impossible shape")
    return int(math.prod(shape))


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _read_safetensors(file: BinaryIO, size: int) -> Contents:
    length = int.from_bytes(file.read(8), "little")
    if length > min(size - 8, MAX_HEADER_BYTES):
        raise ValueError("its header is cut short or too long")
    tensors, total = [], 0
    try:
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            values, dtype = count_values(entry["shape"]), _SAFETENSORS_DTYPES.get(entry["dtype"])
            begin, end = entry["data_offsets"]
            if not (is_count(begin) and is_count(end)):
                raise TypeError
            if end - begin != values * DTYPE_BYTES[dtype] if dtype else 2 * (end - begin) < values:
                raise ValueError("a tensor's shape and size disagree")
            total += end - begin
            if max(end, total) > size - 8 - length:
                raise ValueError("it is shorter than its header says")
            tensors.append(Tensor(name, values, dtype))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError):
        raise ValueError("its header is damaged") from None
    return Contents("safetensors", total, tensors)
