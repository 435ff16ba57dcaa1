"""What a job asks of Slurm, and how its launch uses that."""

from typing import NamedTuple


class Count(NamedTuple):
    """A number that a launcher or a trainer was given."""

    number: int
    source: str  # where, for showing: `torchrun --nnodes`


class Allocation(NamedTuple):
    """The nodes and tasks of `sbatch` and `srun`, beside those that the program inside expects. None is unknown."""

    nodes: int | None = None
    omits_nodes: bool = False  # a batch script names none: it gets one, unless sbatch is given more
    tasks_per_node: int | None = None
    has_step: bool = False  # `srun` or `mpirun` starts the command; otherwise only the first node runs it
    is_part: bool = False  # the step has fewer nodes than its job, so other steps may start the rest
    reaches_other_nodes: bool = False  # the batch script also runs `ssh` or the like, or a step of another launch
    asks_for_gpus: bool | None = None
    dos_file: str | None = None  # the batch script, if its lines end in CR LF
    expected_nodes: Count | None = None
    expected_ranks: Count | None = None  # on each node
    fixed_rank: str | None = None  # a variable such as RANK, to which the batch script gives one value for all tasks
