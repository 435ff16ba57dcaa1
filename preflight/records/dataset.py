"""A dataset's size, as learnt from a sample of its files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DatasetSize:
    format: str
    samples: int | None
    ram_bytes: int  # one copy, as loaded
