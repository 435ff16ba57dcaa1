"""What a caller asks for, from the command line or from Python."""

from collections.abc import Mapping
from dataclasses import field

from preflight.records.cards import CardChoice
from preflight.records.record import record
from preflight.records.settings import Setting


@record
class Request:
    """The options of one run."""

    configs: tuple[str, ...] = ()
    command: tuple[str, ...] = ()  # the launch command, which is read and not run
    settings: Mapping[str, Setting] = field(default_factory=dict)  # `--set`, `--nproc` and `--nnodes`
    machine: str | None = None
    gpu: CardChoice | None = None
    ram: int | None = None  # of a node that is not here
    python: str | None = None
    sysroot: str | None = None
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    live: bool = False
    trace: bool = False
    online: bool = False
    fresh: bool = False  # use no remembered measurement

    @property
    def is_local(self) -> bool:
        """Whether the hardware to judge is the one that we are on."""
        return self.machine is None and self.gpu is None and self.ram is None
