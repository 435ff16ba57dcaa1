"""A model's size, from its config and the headers of its weights."""

from preflight.records.reading import Reading
from preflight.records.sizes import Sizes


def size_model(reading: Reading, online: bool) -> Sizes:
    """Fills `model`, `checkpoint` and `notes`."""
    return Sizes()
