"""The formats that can be sized, and what a reader of one is given and gives back."""

from collections.abc import Callable
from importlib import import_module
from typing import BinaryIO, NamedTuple, cast

TENSOR_OVERHEAD_BYTES = 640  # the objects around one small array or tensor, at most
TABLE_LOW = 0.9  # of an Arrow table: padding and masks of missing values may be dropped
TABLE_HIGH = 2.0  # `to_pandas` holds the table and the frame at once


class UnsizedDataset(Exception):
    """The message says why a dataset cannot be sized."""


class Position(NamedTuple):
    """A place in a file to look at."""

    file: BinaryIO
    size: int  # of the file
    offset: int
    is_sample: bool  # the dataset has one file for each sample


class Piece(NamedTuple):
    """What some bytes of a file become in RAM. The fields are those of `DatasetSize`."""

    disk: float  # the bytes that it stands for: the file's size, if it is the whole file
    samples: float
    ram: float
    low: float
    high: float
    values: float = 0
    touched: float = 0
    parse: float = 0
    dtype: str | None = None
    row_shape: tuple[int, ...] = ()  # files with other rows, such as labels, add no samples


class Format(NamedTuple):
    """A kind of file, and how it is sampled."""

    name: str
    reader: str  # `module.function` in this package, imported on first use; it raises ValueError for a bad file
    pieces: int  # how many to read
    is_read_whole: bool = False  # its headers tell the size of a whole file
    is_array: bool = False  # they tell the size of a batched sample too

    def read(self, position: Position) -> Piece:
        """Size the piece of a file at this position."""
        module, function = self.reader.split(".")
        reader = getattr(import_module(f"{__package__}.{module}"), function)
        return cast(Callable[[Position], Piece], reader)(position)


_SUFFIXES = {
    "jpg jpeg jpe jfif png bmp gif webp tif tiff ppm pgm pbm pnm jp2 avif heic": Format(
        "images", "images.read_image", 400, is_read_whole=True, is_array=True
    ),
    "npy": Format("NumPy", "arrays.read_npy", 128, is_read_whole=True, is_array=True),
    "npz": Format("NumPy", "arrays.read_npz", 64, is_read_whole=True, is_array=True),
    "jsonl ndjson jsonlines": Format("JSONL", "lines.read_jsonl", 96),
    "json": Format("JSON", "json_document.read_json", 64),
    "csv tsv": Format("CSV", "lines.read_csv", 64),
    "txt text": Format("text", "lines.read_text", 64),
    "parquet pq": Format("Parquet", "parquet.read_parquet", 16, is_read_whole=True),
    "arrow feather ipc": Format("Arrow", "arrow.read_arrow", 16, is_read_whole=True),
}
FORMATS = {suffix: format for suffixes, format in _SUFFIXES.items() for suffix in suffixes.split()}
