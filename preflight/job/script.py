"""The training script, parsed and never run."""

from preflight.records.reading import Reading


def read_script(reading: Reading) -> Reading:
    return reading
