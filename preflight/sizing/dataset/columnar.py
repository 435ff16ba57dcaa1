"""Parquet and Arrow files, as the Arrow table that they load into."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from preflight.records.units import MiB
from preflight.sizing.dataset.formats import Piece, Spot, Unsized

SAMPLED_BYTES = 1 * MiB  # of a row group, before its encoding is undone
MAX_SAMPLED_ROWS = 2048
TABLE_LOW = 0.8  # the first rows of a row group stand for all of it
TABLE_HIGH = 2.0  # `to_pandas` holds the table and the frame at once


@contextmanager
def _pyarrow() -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Unsized("it needs pyarrow", "pip install 'train-preflight[arrow]'") from None
    try:
        yield pyarrow
    except (pyarrow.ArrowException, StopIteration, OSError):
        raise ValueError("it is damaged, cut short or empty") from None


def _piece(disk: float, rows: float, size: float) -> Piece:
    return Piece(disk, rows, size, lean=size * TABLE_LOW, greedy=size * TABLE_HIGH)


def read_parquet(spot: Spot) -> Piece:
    """The footer counts the rows. Their size is that of the first few in the row group at the offset."""
    with _pyarrow() as pyarrow:
        file = pyarrow.parquet.ParquetFile(spot.file, buffer_size=MiB, pre_buffer=False)
        groups, rows = file.metadata.num_row_groups, file.metadata.num_rows
        if groups < 1 or rows < 1:
            return _piece(spot.size, 0, 0)
        number = spot.offset * groups // spot.size
        group = file.metadata.row_group(number)
        wanted = min(MAX_SAMPLED_ROWS, max(1, group.num_rows * SAMPLED_BYTES // max(1, group.total_byte_size)))
        batch = next(file.iter_batches(wanted, row_groups=[number], use_threads=False), None)
        size = batch.nbytes / batch.num_rows * group.num_rows if batch and batch.num_rows else 0
        return _piece(spot.size / groups, rows / groups, size)


def read_arrow(spot: Spot) -> Piece:
    """One record batch: that at the offset, or the first of a stream, as Hugging Face datasets writes."""
    is_stream = spot.file.read(6) != b"ARROW1"
    spot.file.seek(0)
    with _pyarrow() as pyarrow:
        if is_stream:
            batch = pyarrow.ipc.open_stream(spot.file).read_next_batch()
            batches = spot.size / spot.file.tell()
            return _piece(spot.size, batch.num_rows * batches, batch.nbytes * batches)
        file = pyarrow.ipc.open_file(spot.file)
        if not file.num_record_batches:
            return _piece(spot.size, 0, 0)
        batch = file.get_batch(spot.offset * file.num_record_batches // spot.size)
        return _piece(spot.size / file.num_record_batches, batch.num_rows, batch.nbytes)
