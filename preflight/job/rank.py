"""What a launcher's variables say when we are called inside a rank."""

from collections.abc import Mapping

from preflight.records.reading import Reading


def read_rank(environ: Mapping[str, str], so_far: Reading) -> Reading:
    return Reading()
