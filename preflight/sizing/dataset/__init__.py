"""A dataset's size in RAM, from a sample of its files."""

from preflight.records.dataset import DatasetSize
from preflight.records.reading import Note, Reading


def size_dataset(reading: Reading) -> tuple[DatasetSize | None, tuple[Note, ...]]:
    return None, ()
