"""How a script is started."""

from typing import NamedTuple

from preflight.job.scope import Scope
from preflight.records.spec import JobSpec

USUAL_GPUS = 8


class Topology(NamedTuple):
    """The counts that a script may ask for, which are known only once the machine is."""

    gpus: int
    world: int


class ScriptStart(NamedTuple):
    """All that a script can find out about its launch."""

    scope: Scope
    words: tuple[str, ...] | None  # its arguments; None where we were not shown them
    counts: Topology  # an example, for the conditions that depend on them
    has_launcher: bool = False  # which sets RANK, LOCAL_RANK and WORLD_SIZE, or Slurm's or MPI's variables
    rank_flag: str | None = None  # that the launcher passes as well, such as `--local_rank`

    @classmethod
    def under(
        cls, launcher: JobSpec, scope: Scope, words: tuple[str, ...] | None, rank_flag: str | None = None
    ) -> "ScriptStart":
        """Return the start that a launcher's settings describe."""
        name, ranks = launcher.value("launch.launcher"), launcher.value("launch.nproc")
        is_one_task = name in ("srun", "mpirun") and ranks in (None, 1)  # it may start the ranks by itself
        has_launcher = name not in (None, "none") and not is_one_task
        gpus = ranks if has_launcher and isinstance(ranks, int) else USUAL_GPUS
        world = gpus * (launcher.value("launch.nnodes") or 1) if has_launcher else 1
        return cls(scope, words, Topology(gpus, world), has_launcher, rank_flag)
