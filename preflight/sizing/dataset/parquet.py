"""A Parquet file as the Arrow table that it loads into, from its footer.

pyarrow aborts the whole process on some damaged footers, and takes longer to import than a check takes to run.
The field numbers are those of `parquet.thrift` in Apache's parquet-format.
"""

from typing import Any, BinaryIO

from preflight.records.units import KiB, MiB
from preflight.sizing.dataset.formats import TABLE_HIGH, TABLE_LOW, Piece, Position
from preflight.sizing.dataset.thrift import Thrift

ENOUGH_FOOTER_BYTES = 64 * KiB  # row groups can only be read in order; the later ones are taken to be alike
PARTLY_READ_LOW = 0.75  # in a file sorted by length, the first row groups overstated the whole by 20%
MAX_FOOTER_BYTES = 4 * MiB  # of the schema and the row groups that are read
PAGE_HEADER_BYTES = 64
MAX_COMPRESSION = 2**20  # a page of one repeated value holds 20,000 of them in some 30 bytes
OFFSET_BYTES = 4  # of each string in a table

_SCHEMA, _ROWS, _ROW_GROUPS = 2, 3, 4  # FileMetaData
_TYPE, _TYPE_LENGTH, _CHILDREN, _CONVERTED_TYPE = 1, 2, 5, 6  # SchemaElement
_COLUMNS, _GROUP_ROWS = 1, 3  # RowGroup
_METADATA = 3  # ColumnChunk
_VALUES, _ENCODED, _ON_DISK, _DATA_PAGE, _DICTIONARY_PAGE, _SIZE_STATISTICS = 5, 6, 7, 9, 11, 16  # ColumnMetaData
_TEXT_BYTES = 1  # SizeStatistics
_PAGE_BYTES, _DICTIONARY = 2, 7  # PageHeader
_ENTRIES = 1  # DictionaryPageHeader

_WIDTHS = {0: 1 / 8, 1: 4, 2: 8, 3: 8, 4: 4, 5: 8}  # BOOLEAN, INT32, INT64, INT96, FLOAT, DOUBLE
_FIXED_LENGTH = 7
_NARROW_WIDTHS = {11: 1, 12: 2, 15: 1, 16: 2}  # UINT_8, UINT_16, INT_8 and INT_16, all stored as INT32

Struct = dict[int, Any]


def read_parquet(position: Position) -> Piece:
    """Size a Parquet file as an Arrow table, from its footer."""
    position.file.seek(max(0, position.size - 8))
    tail = position.file.read(8)
    footer = position.size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != b"PAR1" or footer < 4:
        raise ValueError("it is cut short, encrypted or not Parquet")
    position.file.seek(footer)
    try:
        rows, least, size = _table(Thrift(position.file.read(MAX_FOOTER_BYTES)), position.file, footer)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise ValueError("its footer is damaged") from None
    if not (0 <= least <= size <= position.size * MAX_COMPRESSION and 0 <= rows <= position.size * MAX_COMPRESSION):
        raise ValueError("its footer claims more than the file can hold")
    return Piece(position.size, rows, size, low=least * TABLE_LOW, high=size * TABLE_HIGH)


def _table(thrift: Thrift, file: BinaryIO, data_bytes: int) -> tuple[int, float, float]:
    """Its rows, and its least and its expected size."""
    head: Struct = {}
    for number, kind in thrift.fields():
        if number == _ROW_GROUPS:
            break
        head[number] = thrift.value(kind)
    widths = [_width(column) for column in head[_SCHEMA] if _TYPE in column and not column.get(_CHILDREN)]
    rows = disk = 0
    least = size = 0.0
    for group in thrift.items():
        rows += group[_GROUP_ROWS]
        for width, chunk in zip(widths, group[_COLUMNS], strict=True):
            column = chunk[_METADATA]
            disk += column[_ON_DISK]
            # Text that repeats is stored once, and stays so if it is loaded as categories.
            least += (stored := column[_VALUES] * width if width else column[_ENCODED])
            size += stored if width else max(stored, _text_bytes(column, file))
        if thrift.at > ENOUGH_FOOTER_BYTES:
            break
    if rows < head[_ROWS]:
        least, size = PARTLY_READ_LOW * least * min(data_bytes / disk, head[_ROWS] / rows), size * data_bytes / disk
    return int(head[_ROWS]), least, size


def _width(column: Struct) -> float:
    """0 for text and other values of varying length."""
    fixed = column[_TYPE_LENGTH] if column[_TYPE] == _FIXED_LENGTH else _WIDTHS.get(column[_TYPE], 0)
    return float(_NARROW_WIDTHS.get(column.get(_CONVERTED_TYPE, 0), fixed))


def _text_bytes(column: Struct, file: BinaryIO) -> float:
    """Recent writers state it. Otherwise, where a dictionary holds all values, each is taken to be its mean entry."""
    offsets = column[_VALUES] * OFFSET_BYTES
    if (stated := column.get(_SIZE_STATISTICS, {}).get(_TEXT_BYTES)) is not None:
        return float(offsets + stated)
    file.seek(column.get(_DICTIONARY_PAGE) or column[_DATA_PAGE])
    try:
        page = Thrift(file.read(PAGE_HEADER_BYTES)).struct()
    except (ValueError, IndexError):  # the header of a data page may be longer
        return float(offsets)
    if _DICTIONARY not in page or column[_ENCODED] - page[_PAGE_BYTES] > offsets:
        return float(offsets)
    return float(max(offsets, column[_VALUES] * page[_PAGE_BYTES] / max(1, page[_DICTIONARY][_ENTRIES])))
