"""The storages in RAM that are counted and not held.

A *blank* one stands for weights, or for something computed from them, and has no values. One that is merely *zeroed*
has its true values, as pages that nobody has written read as zeros.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
import sys
import threading
import weakref
from typing import Any

import torch

from ...events import RamCounted
from .. import barrier, memory
from ..channel import FOLDER, local_rank, send
from ..tensors import is_dense, is_whole
from . import library

MiB = 2**20

LARGE_BYTES = MiB  # a smaller tensor is always held
HELD_WEIGHT_BYTES = 128 * MiB  # a model of up to this size keeps its values
LEAST_REPORTED_BYTES, LEAST_REPORTED_SHARE = 4 * MiB, 0.005  # of a change

_ATTRIBUTE = "_preflight_block"


class _Ledger:
    """Adds up the counted bytes, and tells the supervisor of each notable change."""

    def __init__(self) -> None:
        self._total = self._inherited = self._reported = 0
        self._lock = threading.RLock()

    def counted(self) -> int:
        return max(self._total - self._inherited, 0)

    def after_fork(self) -> None:
        self._inherited, self._reported, self._lock = self._total, 0, threading.RLock()

    def add(self, change: int) -> None:
        with self._lock:
            self._total += change
            counted = self.counted()
            if abs(counted - self._reported) < max(LEAST_REPORTED_BYTES, LEAST_REPORTED_SHARE * counted):
                return
            self._reported = counted
            if FOLDER in os.environ:
                is_rank = local_rank() is None or barrier.is_own_slot()
                send(RamCounted(counted, memory.anonymous_bytes(), barrier.next_number() if is_rank else None))


ledger = _Ledger()


class Block:
    """What a real run would have written into one storage. It lives as long as the storage does."""

    def __init__(self, size: int) -> None:
        self.size = size  # the most that may be counted
        self.is_blank = False
        self.value: float = 0.5  # what a blank element is taken for; see `weights/shapes.py`
        self._written: dict[int, int] = {}  # the length of each part, by its offset
        self._held: dict[int, int] = {}  # the parts that did get pages
        self._written_bytes = self._held_bytes = self._counted = 0

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if self._counted and not is_finalizing():
            ledger.add(-self._counted)

    @property
    def is_untouched(self) -> bool:
        """Whether nothing has really been written into it."""
        return not self._held

    def covers(self, offset: int, size: int) -> bool:
        """Whether this part is counted already."""
        return self.is_untouched and (self._written_bytes >= self.size or self._written.get(offset, 0) >= size)

    def note_write(self, offset: int, size: int, is_real: bool) -> None:
        """Take note that a part has been written: really, or only in the count."""
        self._written_bytes += max(size - self._written.get(offset, 0), 0)
        self._written[offset] = max(size, self._written.get(offset, 0))
        self._held_bytes -= self._held.pop(offset, 0)
        if is_real:
            self._held[offset] = size
            self._held_bytes += size
        before, self._counted = self._counted, max(min(self._written_bytes, self.size) - self._held_bytes, 0)
        ledger.add(self._counted - before)

    def note_scattered_write(self, size: int) -> None:
        """Take note of a real write whose place is unknown."""
        self.note_write(-1, self._held.get(-1, 0) + size, is_real=True)


_mapped: dict[int, tuple[list[int], list[int]]] = {}  # by a mapped file's address, where its blank parts start and end


def note_mapping(storage: Any, blank_parts: list[range]) -> None:
    """Take note of the parts of a mapped file that hold weights."""
    if blank_parts:
        parts = sorted(blank_parts, key=lambda part: part.start)
        _mapped[storage.data_ptr()] = ([part.start for part in parts], [part.stop for part in parts])
        weakref.finalize(storage, _mapped.pop, storage.data_ptr(), None).atexit = False


def _is_in_mapped_weights(tensor: torch.Tensor) -> bool:
    if not _mapped or tensor.untyped_storage().resizable():
        return False
    for address, (starts, ends) in list(_mapped.items()):
        offset = tensor.data_ptr() - address
        if starts[0] <= offset < ends[-1]:
            return offset < ends[bisect.bisect(starts, offset) - 1]
    return False


def is_in_ram(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor with a storage on the CPU."""
    if torch.nn.parameter.is_lazy(tensor):  # it has no shape yet
        return False
    has_storage = tensor.is_cpu and is_dense(tensor) and not tensor.is_quantized
    return has_storage and type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl


def is_large(tensor: torch.Tensor) -> bool:
    """Whether its own elements, and not its whole storage, are worth counting."""
    return tensor.numel() * tensor.element_size() >= LARGE_BYTES


def is_pinned(tensor: torch.Tensor) -> bool:
    """Whether the virtual GPU's library counts it, written or not."""
    return torch.cuda.is_initialized() and tensor.is_pinned()  # type: ignore[no-untyped-call]


def is_own(storage: Any) -> bool:
    """Whether torch allocated it for itself. Anything else may be seen by numpy, a file or another process."""
    return bool(storage.resizable() and not storage.is_shared())


def block_of(tensor: torch.Tensor) -> Block | None:
    """Return the block of a tensor in RAM, if it has one."""
    return storage_block(tensor.untyped_storage())


def storage_block(storage: Any) -> Block | None:
    """Return a storage's block, if it has one."""
    return getattr(storage, _ATTRIBUTE, None)


def is_blank(tensor: torch.Tensor) -> bool:
    """Whether this tensor is in RAM, and its values are not those that a real run would have there."""
    if not is_in_ram(tensor):
        return False
    block = block_of(tensor)
    return block.is_blank if block else _is_in_mapped_weights(tensor)


def is_zeroed(tensor: torch.Tensor) -> bool:
    """Whether its storage truly holds nothing but zeros, which take no RAM here."""
    block = block_of(tensor)
    return bool(block and not block.is_blank and block.is_untouched)


def is_unwritten(tensor: torch.Tensor) -> bool:
    """Whether its storage is large, and has been allocated and no more. Writes through numpy show too."""
    storage = tensor.untyped_storage()
    if storage.nbytes() < LARGE_BYTES or not is_own(storage):
        return False
    return memory.absent_bytes(storage.data_ptr(), storage.nbytes()) > storage.nbytes() - 2 * mmap.PAGESIZE


def _new_block(tensor: torch.Tensor) -> Block:
    storage = tensor.untyped_storage()
    is_counted = storage.nbytes() >= LARGE_BYTES and not is_pinned(tensor)
    block = Block(storage.nbytes() if is_counted else 0)
    setattr(storage, _ATTRIBUTE, block)
    return block


def taint(tensor: torch.Tensor) -> Block:
    """Make its storage blank, and count nothing more."""
    block = block_of(tensor) or _new_block(tensor)
    block.is_blank = True
    return block


def write_blank(tensor: torch.Tensor) -> Block:
    """Count a write of weights into it."""
    block = taint(tensor)
    _count_write(tensor, block)
    return block


def write_zeros(tensor: torch.Tensor) -> None:
    """Fill a whole storage of torch's own with zeros, without taking pages for them."""
    _count_write(tensor, _new_block(tensor))
    octets = octets_of(tensor.untyped_storage())
    octets[: mmap.PAGESIZE].zero_()  # it shares its first and last pages with others
    octets[-mmap.PAGESIZE :].zero_()


def _count_write(tensor: torch.Tensor, block: Block) -> None:
    storage, size = tensor.untyped_storage(), tensor.numel() * tensor.element_size()
    offset = int(tensor.storage_offset()) * tensor.element_size()
    if block.size and block.covers(offset, size):
        return
    if is_own(storage) and is_large(tensor) and (is_whole(tensor) or tensor.is_contiguous()):
        library.drop_pages(tensor.data_ptr(), size, is_for_good=is_whole(tensor))
        for edge in (0, size - mmap.PAGESIZE):  # or numpy would find old bytes there, and NaNs among them
            ctypes.memset(tensor.data_ptr() + edge, 0, mmap.PAGESIZE)
    block.note_write(offset, size, is_real=False)


def new_blank(size: int) -> torch.Tensor:
    """Return so many blank bytes, which are counted for as long as they live."""
    octets = torch.empty(size, dtype=torch.uint8, device="cpu")
    write_blank(octets)
    return octets


def hold_zeros(tensor: torch.Tensor) -> None:
    """Give a zeroed storage its pages after all, as writes that we cannot see would be counted twice."""
    storage = tensor.untyped_storage()
    if storage_block(storage) and storage.nbytes() < memory.machine_bytes() / 2:
        forget(storage)
        library.take_pages(storage.data_ptr(), storage.nbytes())


def octets_of(storage: Any) -> torch.Tensor:
    """Return a tensor of all the bytes of a storage in RAM."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def forget(storage: Any) -> None:
    """Take its values as true, and its RAM as held."""
    vars(storage).pop(_ATTRIBUTE, None)


def after_move(storage: Any) -> None:
    """A storage has been resized or shared, so its bytes lie elsewhere. Blank ones stay so."""
    block = storage_block(storage)
    forget(storage)
    if block and block.is_blank and storage.nbytes():
        taint(octets_of(storage))
