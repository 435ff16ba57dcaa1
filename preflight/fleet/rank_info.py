"""Which process of which node this is, and where the fleet meets, from the launcher's variables."""

from collections.abc import Mapping
from typing import NamedTuple

from preflight.fleet.hostlist import MAX_HOSTS, expand
from preflight.inputs import scalars
from preflight.job.rank import FIRST_SPECIAL_STEP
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

    def number(*names: str, least: int = 0, most: int = 10 * MAX_HOSTS) -> int | None:
        name = next((name for name in names if environ.get(name)), None)
        try:
            return scalars.integer(environ[name], least, most) if name else None
        except ValueError as error:
            raise InputError(f"{name} is {scalars.shown(environ[name or ''])}; write {error}") from None

    step = number("SLURM_STEP_ID", "SLURM_STEPID", most=2**32)
    # A job script may export one RANK for all tasks, so those count only where torchrun or no `srun` set them.
    tasks = 0 if _is_lone_shell(environ, step) else number("SLURM_STEP_NUM_TASKS") or 0
    by_srun = tasks > 1 and "SLURM_PROCID" in environ and "LOCAL_WORLD_SIZE" not in environ
    if not by_srun and (rank := number("RANK")) is not None and (processes := number("WORLD_SIZE", least=1)):
        local_rank, per_node = number("LOCAL_RANK") or 0, number("LOCAL_WORLD_SIZE", least=1) or 1
        if local_rank >= per_node:
            raise InputError(f"LOCAL_RANK is {local_rank}; set LOCAL_WORLD_SIZE to the processes on each node")
        node, nodes = number("GROUP_RANK"), number("GROUP_WORLD_SIZE", least=1) or -(-processes // per_node)
        node = rank // per_node if node is None else node
    elif number("SLURM_PROCID") is not None and not _is_lone_shell(environ, step):
        processes = number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", least=1)
        nodes = number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES", least=1) or processes or 1
        local_rank, node = number("SLURM_LOCALID") or 0, number("SLURM_NODEID", "SLURM_PROCID") or 0
    else:
        raise InputError(NO_LAUNCHER)
    if node >= nodes:
        raise InputError(f"the launcher's variables call this node {node} of {nodes}; numbers start at 0")
    hosts = _slurm_hosts(environ)
    address = environ.get("MASTER_ADDR") or ("localhost" if nodes == 1 else hosts[0] if hosts else None)
    port = number("MASTER_PORT", least=1, most=65535)
    if port is None and (job := number("SLURM_JOB_ID", most=2**32)) is not None:
        port = FIRST_PORT + (job * 16 + (step or 0)) % PORTS
    if not address or not port:
        raise InputError("set MASTER_ADDR to node 0's address and MASTER_PORT to a free port on it, on every node")
    return RankInfo(
        node=node,
        nodes=nodes,
        local_rank=local_rank,
        processes=max(processes or 0, nodes),
        address=address,
        port=port,
        launcher_has_store=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        attempt=environ.get("TORCHELASTIC_RESTART_COUNT", "0"),
        slurm_name=environ.get("SLURMD_NODENAME"),
        slurm_hosts=tuple(hosts) if len(hosts) == nodes else (),
    )


def _is_lone_shell(environ: Mapping[str, str], step: int | None) -> bool:
    """A batch script or an interactive shell looks like task 0, but no other node is coming."""
    if step is None:
        return environ.get("ENVIRONMENT") == "BATCH"
    return step >= FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in environ


def _slurm_hosts(environ: Mapping[str, str]) -> list[str]:
    names = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    name = next((name for name in names if environ.get(name)), None)
    try:
        return expand(environ[name]) if name else []
    except ValueError as error:
        raise InputError(f"{name} is {scalars.shown(environ[name or ''])}; write {error}") from None
