"""Which process of which node this is, and where the fleet meets, from the launcher's variables."""

from collections.abc import Mapping
from typing import NamedTuple

from preflight.fleet.hostlist import MAX_HOSTS, expand
from preflight.inputs import scalars
from preflight.job.rank import RunningRank, slurm_task, torch_rank
from preflight.records.errors import InputError

FIRST_PORT, PORTS = 20_000, 9_000  # below torchrun's ports and those that Linux hands out by itself

NO_LAUNCHER = """\
fleet is started on every node by a launcher, and none is seen here. Use one of:
  srun --nodes 4 --ntasks-per-node 1 python -m preflight fleet
  torchrun --nnodes 4 --node-rank N --master-addr HOST -m preflight fleet
or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT on each node"""

_RANK_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"),
    *("ROLE_RANK", "ROLE_WORLD_SIZE", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"),
)


class RankInfo(NamedTuple):
    """This process's place in the fleet."""

    node: int
    nodes: int
    local_rank: int  # only the first process of a node checks it
    processes: int  # on all nodes
    address: str
    port: int
    launcher_has_store: bool  # torchrun lends its own
    attempt: str  # torchrun keeps its store over restarts, so keys must not repeat
    slurm_name: str | None
    slurm_hosts: tuple[str, ...]  # empty unless Slurm lists exactly this fleet

    @property
    def leads(self) -> bool:
        """Whether this is the process that writes the report."""
        return self.node == 0 and self.local_rank == 0


def is_launch_variable(variable: str) -> bool:
    """Whether it describes the fleet's own launch, which a check would take for the job's."""
    return variable in _RANK_VARIABLES or variable.startswith(("TORCHELASTIC_", "OMPI_COMM_WORLD_", "MPI_LOCAL"))


def read_rank_info(environ: Mapping[str, str]) -> RankInfo:
    """Read this process's place from torchrun's or Slurm's variables. Raises InputError if they give none."""
    rank = _running_rank(environ)
    if rank.node >= rank.nnodes:
        raise InputError(f"the launcher's variables call this node {rank.node} of {rank.nnodes}; numbers start at 0")
    hosts = _slurm_hosts(environ)
    address = environ.get("MASTER_ADDR") or ("localhost" if rank.nnodes == 1 else next(iter(hosts), None))
    port = _number(environ, "MASTER_PORT", least=1, most=65535)
    if port is None and (job := _number(environ, "SLURM_JOB_ID", most=2**32)) is not None:
        step = _number(environ, "SLURM_STEP_ID", most=2**32) or 0
        port = FIRST_PORT + (job * 16 + step) % PORTS
    if not address or not port:
        raise InputError("set MASTER_ADDR to node 0's address and MASTER_PORT to a free port on it, on every node")
    return RankInfo(
        node=rank.node,
        nodes=rank.nnodes,
        local_rank=rank.local_rank,
        processes=max(rank.processes, rank.nnodes),
        address=address,
        port=port,
        launcher_has_store=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        attempt=environ.get("TORCHELASTIC_RESTART_COUNT", "0"),
        slurm_name=environ.get("SLURMD_NODENAME"),
        slurm_hosts=tuple(hosts) if len(hosts) == rank.nnodes else (),
    )


def _running_rank(environ: Mapping[str, str]) -> RunningRank:
    """A job script may export one RANK for all tasks, so it counts only where torchrun or no `srun` set it."""
    rank, task = torch_rank(environ), slurm_task(environ, is_expected=True)
    if rank is None and not (task and task.processes > 1):
        rank = _one_per_node(environ)
    if not (found := rank or task):
        raise InputError(NO_LAUNCHER)
    if found.nnodes > 10 * MAX_HOSTS:
        raise InputError(f"the launcher's variables give {found.nnodes:,} nodes; is {found.variable} right?")
    return found


def _one_per_node(environ: Mapping[str, str]) -> RunningRank | None:
    """Read RANK and WORLD_SIZE as they are set by hand."""
    node, nodes = _number(environ, "RANK"), _number(environ, "WORLD_SIZE", least=1)
    if node is None or not nodes:
        return None
    if local_rank := _number(environ, "LOCAL_RANK"):
        raise InputError(f"LOCAL_RANK is {local_rank}; set LOCAL_WORLD_SIZE to the processes on each node")
    return RunningRank(None, 0, 1, node, nodes, nodes, "WORLD_SIZE")


def _number(environ: Mapping[str, str], name: str, least: int = 0, most: int = 10 * MAX_HOSTS) -> int | None:
    try:
        return scalars.integer(environ[name], least, most) if environ.get(name) else None
    except ValueError as error:
        raise InputError(f"{name} is {scalars.shown(environ[name])}; write {error}") from None


def _slurm_hosts(environ: Mapping[str, str]) -> list[str]:
    names = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    name = next((name for name in names if environ.get(name)), None)
    try:
        return expand(environ[name]) if name else []
    except ValueError as error:
        raise InputError(f"{name} is {scalars.shown(environ[name or ''])}; write {error}") from None
