"""A Parquet file, as the Arrow table that it loads into."""

from typing import Any

from preflight.records.units import MiB
from preflight.sizing.dataset.formats import TABLE_HIGH, TABLE_LOW, Piece, Spot, Unsized

SAMPLED_BYTES = 1 * MiB  # of a row group
MAX_SAMPLED_ROWS = 1024
BATCH_ROWS = 128
MAX_COLUMN_CHUNKS = 2048  # of the footer; beyond them, evenly spaced row groups stand for all
MAX_VALUES_PER_BYTE = 2**20  # a page of one repeated value is 20,000 values in some 30 bytes

_VALUE_BYTES = {"BOOLEAN": 1 / 8, "INT32": 4, "INT64": 8, "INT96": 8, "FLOAT": 4, "DOUBLE": 8}
_NARROW_BYTES = {"INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}  # stored as INT32


def read_parquet(spot: Spot) -> Piece:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Unsized("Parquet needs pyarrow", "pip install pyarrow") from None
    try:
        file = pyarrow.parquet.ParquetFile(spot.file, buffer_size=MiB, pre_buffer=False)
        groups, rows = file.metadata.num_row_groups, file.metadata.num_rows
        if groups < 1 or rows < 1:
            return Piece(spot.size, 0, 0, 0, 0)
        chosen = range(0, groups, min(groups, 1 + groups * file.metadata.num_columns // MAX_COLUMN_CHUNKS))
        counts = {number: file.metadata.row_group(number).num_rows for number in chosen}
        stated = sum(_from_footer(file, number) for number in chosen) * rows / max(1, sum(counts.values()))
        middle = max(counts, key=lambda number: (counts[number], -abs(number - groups // 2)))
        size = stated * max(1, _from_first_rows(file, middle) / max(1, _from_footer(file, middle)))
    except (pyarrow.ArrowException, OSError):
        raise ValueError("it is damaged or cut short") from None
    if stated < 0 or max(rows, size) > spot.size * MAX_VALUES_PER_BYTE:
        raise ValueError("its footer claims more than the file can hold")
    return Piece(spot.size, rows, size, lean=stated * TABLE_LOW, greedy=size * TABLE_HIGH)


def _from_footer(file: Any, number: int) -> float:
    """Exact for numbers. Text that repeats is stored once, so it takes at least this much."""
    group, size = file.metadata.row_group(number), 0.0
    for index in range(group.num_columns):
        column, kind = group.column(index), file.schema.column(index)
        width = _NARROW_BYTES.get(kind.converted_type) or _VALUE_BYTES.get(kind.physical_type)
        size += column.num_values * width if width else column.total_uncompressed_size
    return size


def _from_first_rows(file: Any, number: int) -> float:
    group = file.metadata.row_group(number)
    step = min(BATCH_ROWS, max(1, group.num_rows * SAMPLED_BYTES // max(1, group.total_byte_size)))
    rows = size = 0
    for batch in file.iter_batches(step, row_groups=[number], use_threads=False):
        rows, size = rows + batch.num_rows, size + batch.nbytes
        if rows >= MAX_SAMPLED_ROWS or size >= SAMPLED_BYTES:
            break
    return float(size / rows * group.num_rows) if rows else 0
