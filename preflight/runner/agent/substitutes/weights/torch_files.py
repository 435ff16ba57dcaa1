"""`torch.save` leaves holes in place of blank tensors, and `torch.load` counts weights without reading them.

DeepSpeed and torch.distributed.checkpoint save through these too. A file keeps its true apparent size.
"""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

import torch

from ...imports import after_import
from .. import blanks
from .names import weights_among

ZEROS_AT_ONCE = 4 * blanks.MiB

_LIST_OF_BLANKS = "blank_records"  # one more record of the archive


def install() -> None:
    """Patch torch's serialization, and Lightning's way around it."""
    serialization: Any = torch.serialization
    serialization._load = _loading(serialization._load)
    serialization._save = _saving(serialization._save)
    writer = serialization._open_zipfile_writer_buffer
    real_init = writer.__init__
    writer.__init__ = lambda self, stream: real_init(self, _SkippingStream(stream))
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.utilities.cloud_io", _save_without_buffer)


class _Proxy:
    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _SkippingStream(_Proxy):
    """torch seeks past a record that it does not write, which not every stream can."""

    def seek(self, size: int, whence: int) -> None:
        stream = self._real
        if type(stream).__name__ == "NoCloseWriter":  # of torch.distributed.checkpoint
            stream = stream.raw
        if getattr(stream, "seekable", bool)() and "a" not in str(getattr(stream, "mode", "")):
            stream.seek(size, whence)
            return
        for done in range(0, size, ZEROS_AT_ONCE):
            stream.write(bytes(min(size - done, ZEROS_AT_ONCE)))


class _Writer(_Proxy):
    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self.blank_records: list[str] = []

    def write_record(self, name: str, content: Any, size: int) -> None:
        if isinstance(content, torch.UntypedStorage) and size >= blanks.LARGE_BYTES:
            octets = blanks.octets_of(content)
            if blanks.is_blank(octets):
                self.blank_records.append(name)
            if blanks.is_blank(octets) or blanks.is_zeroed(octets):
                self._real.write_record_metadata(name, size)
                return
        self._real.write_record(name, content, size)


def _saving(real: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(real)
    def save(value: Any, archive: Any, *args: Any, **kwargs: Any) -> None:
        writer = _Writer(archive)
        real(value, writer, *args, **kwargs)
        if listing := "\n".join(writer.blank_records):
            archive.write_record(_LIST_OF_BLANKS, listing, len(listing))

    return save


def _save_without_buffer(module: Any) -> None:
    """Lightning saves into RAM first, where a hole takes room like anything else."""
    real = module._atomic_save

    @functools.wraps(real)
    def atomic_save(checkpoint: Any, filepath: Any) -> None:
        if "://" in str(filepath):
            real(checkpoint, filepath)
            return
        os.makedirs(os.path.dirname(os.path.abspath(filepath)), exist_ok=True)
        torch.save(checkpoint, filepath)
        blanks.new_blank(os.path.getsize(filepath))  # the buffer, for the peak

    module._atomic_save = atomic_save


class _Reader(_Proxy):
    def __init__(self, real: Any) -> None:
        super().__init__(real)
        self._weight_bytes = 0
        self._blank_records: set[str] = set()
        if real.has_record(_LIST_OF_BLANKS):
            self._blank_records.update(real.get_record(_LIST_OF_BLANKS).decode().split())

    @functools.cached_property
    def _weight_records(self) -> set[str]:
        names = _names_by_record(self._real.get_record("data.pkl"))
        weights = weights_among(set(names.values()))
        return {record for record, name in names.items() if name in weights}

    def get_storage_from_record(self, record: str, size: int, kind: Any) -> Any:
        if record in self._blank_records:
            return blanks.new_blank(size)
        if size >= blanks.LARGE_BYTES and record in self._weight_records:
            self._weight_bytes += size
            if self._weight_bytes > blanks.HELD_WEIGHT_BYTES:
                return blanks.new_blank(size)
        return self._real.get_storage_from_record(record, size, kind)

    def blank_parts(self, file_bytes: int) -> list[range]:
        """Return where the file holds weights."""
        records = self._blank_records
        if file_bytes > blanks.HELD_WEIGHT_BYTES:
            records = records | self._weight_records
        offsets = {self._real.get_record_offset(record): record for record in self._real.get_all_records()}
        starts = sorted(offsets)
        return [range(start, end) for start, end in zip(starts, [*starts[1:], file_bytes]) if offsets[start] in records]


def _loading(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def load(archive: Any, *args: Any, **kwargs: Any) -> Any:
        reader, mapping = _Reader(archive), kwargs.get("overall_storage")
        if mapping is not None:
            blanks.note_mapping(mapping, reader.blank_parts(mapping.nbytes()))
        return real(reader, *args, **kwargs)

    return load


def _names_by_record(pickled: bytes) -> dict[str, str]:
    """Return the key under which each storage first appears. Its strings come in the order: key, "storage", number."""
    import pickletools

    names: dict[str, str] = {}
    remembered: dict[Any, str] = {}
    strings, last = ["", ""], None
    for opcode, argument, _ in pickletools.genops(pickled):
        text = None
        if opcode.name.endswith("PUT") and last is not None:
            remembered[argument] = last
        elif opcode.name.endswith("GET"):
            text = remembered.get(argument)
        elif "UNICODE" in opcode.name:
            text = str(argument)
        if text is not None:
            if strings[1] == "storage":
                names.setdefault(f"data/{text}", strings[0])
            strings = [strings[1], text]
        last = text
    return names
