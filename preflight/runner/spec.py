"""What a run is to be."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from preflight.records.gpu import Gpu


class RunOptions(NamedTuple):
    """How far a run goes, and what it may touch."""

    steps: int
    seconds: float
    cycle: bool = False  # rehearse the whole run
    keep_writes: bool = False
    allow_network: bool = False
    may_shorten: bool = False  # `steps` is only the default
    free_ram: Callable[[], int] | None = None  # reads what the guard keeps a reserve of; by default, this machine's


class Hardware(NamedTuple):
    """What the script is to find."""

    gpu: Literal["virtual", "real", "none"]
    gpus: tuple[Gpu, ...] = ()
    overhead: int = 0  # of each card, which torch's allocator cannot have
    cpus: int | None = None  # of the machine being judged, if that is another

    @property
    def usable_bytes(self) -> int:
        """What CUDA sees of the smallest card."""
        return min(((gpu.memory or 0) - (gpu.reserved or 0) for gpu in self.gpus), default=0)


class RankLayout(NamedTuple):
    """The ranks that the command is expected to start."""

    launcher: str | None = None
    nproc: int = 1
    nnodes: int = 1


class RunSpec(NamedTuple):
    """One run of a command."""

    command: tuple[str, ...]
    env: dict[str, str]  # all of its variables
    python: str  # the interpreter that it most likely uses
    hardware: Hardware
    options: RunOptions
    layout: RankLayout = RankLayout()
    watched_ranks: int = 1  # so many ranks run; any further one ends as it starts
    walks_until: int = 0  # a rehearsal skips no step before this one
    whole_evaluations_until: int = 0  # nor any batch of an evaluation before this step
    may_restart: bool = False  # from the first checkpoint, if the script seems to look for one
