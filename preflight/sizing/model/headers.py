"""Reading the tensors of one weights file from its header alone."""

import json
import os
from typing import Any, BinaryIO

from preflight.inputs.files import open_regular, reason
from preflight.records.units import DTYPE_BYTES, MiB
from preflight.sizing.model.errors import Unsized
from preflight.sizing.model.tensors import Contents, Tensor, count_values, is_count

MAX_JSON_BYTES = 16 * MiB  # a header or an index takes about 100 bytes a tensor, and DeepSeek-V3 has 92,000

_SAFETENSORS_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_SAFETENSORS_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_SAFETENSORS_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}


def read_contents(path: str) -> Contents:
    """Read a file's header. The format is told by the content, as people rename files."""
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


def _read_safetensors(file: BinaryIO, size: int) -> Contents:
    length = int.from_bytes(file.read(8), "little")
    if length > min(size - 8, MAX_JSON_BYTES):
        raise ValueError("its header is cut short or too long")
    try:
        header = json.loads(file.read(length))
        entries = [
            (Tensor(name, count_values(entry["shape"]), _SAFETENSORS_DTYPES.get(entry["dtype"])), *_span(entry))
            for name, entry in header.items()
            if name != "__metadata__"
        ]
    except (ValueError, RecursionError, KeyError, TypeError):
        raise ValueError("its header is damaged") from None
    for tensor, begin, end in entries:
        held = end - begin
        if held != tensor.values * DTYPE_BYTES[tensor.dtype] if tensor.dtype else 2 * held < tensor.values:
            raise ValueError("a tensor's shape and size disagree")
    total = sum(end - begin for _, begin, end in entries)
    if max([total, *(end for _, _, end in entries)]) > size - 8 - length:
        raise ValueError("it is shorter than its header says")
    return Contents("safetensors", total, [tensor for tensor, _, _ in entries])


def _span(entry: Any) -> tuple[int, int]:
    begin, end = entry["data_offsets"]
    if not (is_count(begin) and is_count(end)):
        raise TypeError
    return begin, end
