"""GPUs and their driver."""

from preflight.machine.target import Target
from preflight.records.gpu import Driver, Gpu


def probe_nvidia(target: Target) -> tuple[tuple[Gpu, ...] | None, Driver, str | None]:
    """The GPUs, the driver, and the maker of any other accelerator."""
    return None, Driver(), None
