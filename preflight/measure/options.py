"""What the user asked of a run."""

from collections.abc import Callable
from typing import NamedTuple


class RunOptions(NamedTuple):
    """The options that only `measure` has."""

    steps: int
    seconds: float
    free_ram: Callable[[], int]  # of this very machine, for the guard
    virtual: bool = False
    cycle: bool = False
    keep_writes: bool = False
