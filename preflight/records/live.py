"""What the tests of `--live` found."""

from typing import NamedTuple


class Outcome(NamedTuple):
    test: str  # imports, gpu, allreduce or loader
