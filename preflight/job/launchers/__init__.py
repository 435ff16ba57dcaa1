"""Launch commands, read and never run."""

from collections.abc import Sequence

from preflight.records.reading import Reading


def read_command(command: Sequence[str]) -> Reading:
    raise NotImplementedError
