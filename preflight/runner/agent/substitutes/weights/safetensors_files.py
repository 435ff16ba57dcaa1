"""Writes safetensors files with holes in place of blank tensors, and finds the weights in those that are mapped.

Such a file is the length of its header in 8 bytes, the header in JSON, and then each tensor's bytes.
"""

from __future__ import annotations

import functools
import json
import mmap
import os
from collections.abc import Mapping
from typing import IO, Any, Callable

import torch

from ...imports import after_import
from .. import blanks
from .counting import is_weights_on_card
from .names import weights_among

LENGTH_BYTES = 8
MOST_HEADER_BYTES = 100_000_000  # the library's own limit
BLOCK_BYTES = 64 * 1024  # a file system's is no larger
COPIED_AT_ONCE = 4 * blanks.MiB

_METADATA = "__metadata__"


def install() -> None:
    """Patch the mapping of files, and safetensors' saves."""
    storage_class: Any = torch.UntypedStorage
    real_from_file = storage_class.from_file

    def from_file(filename: Any, *args: Any, **kwargs: Any) -> Any:
        storage = real_from_file(filename, *args, **kwargs)
        blanks.note_mapping(storage, _blank_parts(filename))
        return storage

    def patch_saving(module: Any) -> None:
        module.save_file = _saving(module.save_file, copies_to_bytes=not hasattr(module, "_flatten_as_ptr"))

    storage_class.from_file = staticmethod(from_file)
    after_import("safetensors.torch", patch_saving)


def _read_header(file: IO[bytes]) -> dict[str, Any]:
    """Return it, and leave the file at its first tensor. It is empty for a file of any other format."""
    length = int.from_bytes(file.read(LENGTH_BYTES), "little")
    try:
        return dict(json.loads(file.read(length))) if length < MOST_HEADER_BYTES else {}
    except (ValueError, TypeError):
        return {}


def _write_header(file: IO[bytes], header: Mapping[str, Any], alignment: int) -> None:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % alignment)
    file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)


def _blank_parts(path: str) -> list[range]:
    with open(path, "rb") as file:
        entries = _read_header(file)
        entries.pop(_METADATA, None)
        base, is_large = file.tell(), os.path.getsize(path) > blanks.HELD_WEIGHT_BYTES
        weights = weights_among(entries) if is_large else set()
        parts = {name: range(*(base + at for at in entry["data_offsets"])) for name, entry in entries.items()}
        return [part for name, part in parts.items() if part and (name in weights or _is_hole(file, part))]


def _is_hole(file: IO[bytes], part: range) -> bool:
    margin = BLOCK_BYTES if len(part) >= blanks.LARGE_BYTES else 0  # it may share its outer blocks with neighbours
    try:
        return os.lseek(file.fileno(), part.start + margin, os.SEEK_DATA) >= part.stop - margin
    except OSError:  # no data follows
        return True


def write_blank_file(path: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write a file with the names, types and shapes of these tensors, that is otherwise one hole."""
    from safetensors.torch import _TYPES

    type_names = {dtype: name for name, dtype in _TYPES.items()}
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps each aligned
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[name] = {"dtype": type_names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    with open(path, "wb") as file:
        _write_header(file, header, mmap.PAGESIZE)
        file.truncate(file.tell() + end)


def _saving(real: Callable[..., None], copies_to_bytes: bool) -> Callable[..., None]:
    @functools.wraps(real)
    def save_file(tensors: Any, filename: Any, metadata: Any = None) -> None:
        holes = {name: one for name, one in tensors.items() if _is_hole_to_be(one)} if isinstance(tensors, dict) else {}
        if not holes:
            real(tensors, filename, metadata)
            return
        # The library holds all tensors in RAM at once. It gets one element of each, so that it still makes its checks.
        held = [blanks.new_blank(one.nbytes) for one in holes.values() if one.is_cuda or copies_to_bytes]
        real({**tensors, **{name: one.view(-1)[:1] for name, one in holes.items()}}, filename, metadata)
        _widen(filename, holes)
        del held

    return save_file


def _is_hole_to_be(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    if not tensor.is_contiguous() or not blanks.is_large(tensor):
        return False
    return is_weights_on_card(tensor) if tensor.is_cuda else blanks.is_blank(tensor)


def _widen(path: str, holes: Mapping[str, torch.Tensor]) -> None:
    """Write the file again, with room for all of each of these tensors."""
    with open(path, "rb") as narrow:
        header = _read_header(narrow)
        lengths, end = {}, 0
        for name in sorted(header.keys() - {_METADATA}, key=lambda name: header[name]["data_offsets"]):
            entry = header[name]
            lengths[name] = length = entry["data_offsets"][1] - entry["data_offsets"][0]
            if name in holes:
                entry["shape"], length = list(holes[name].shape), holes[name].nbytes
            entry["data_offsets"], end = [end, end + length], end + length
        os.unlink(path)
        with open(path, "wb") as wide:
            _write_header(wide, header, LENGTH_BYTES)
            for name, length in lengths.items():
                if name in holes:
                    narrow.seek(length, os.SEEK_CUR)
                    wide.seek(holes[name].nbytes, os.SEEK_CUR)
                    continue
                for done in range(0, length, COPIED_AT_ONCE):
                    wide.write(narrow.read(min(length - done, COPIED_AT_ONCE)))
            wide.truncate()
