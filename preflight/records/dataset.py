"""A dataset's size, as learnt from a sample of its files."""

from typing import NamedTuple


class DatasetSize(NamedTuple):
    """One copy of a dataset in RAM."""

    format: str  # `images`, `JSONL`
    samples: int
    ram_bytes: int  # one copy, as the usual reader loads it
    low_bytes: int  # with the reader that takes least, less the sampling error
    high_bytes: int  # with the reader that takes most, plus the sampling error
    error: float = 0.0  # the sampling error alone, as a share of `ram_bytes`
    values: int = 0  # its numbers or pixel channels, which `dataset.dtype` resizes; 0 where it is mostly text
    dtype: str | None = None  # of arrays and images
    touched_bytes: int = 0  # on pages that hold a reference count, so that reading copies them; 0 for arrays
    parse_bytes: int = 0  # held besides while it is parsed
    is_batched_as_is: bool = False  # rows of an array; images are usually resized, and text is tokenized
    is_complete: bool = True  # false when time ran out before all files were counted

    @property
    def has_countable_samples(self) -> bool:
        """False where the script cuts its own samples from text or from a row of tokens, or where files were missed."""
        return self.is_complete and self.format != "text" and self.values != self.samples
