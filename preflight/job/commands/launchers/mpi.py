"""`mpirun` and `mpiexec`, of Open MPI and of MPICH."""

import re
from collections.abc import Mapping
from itertools import pairwise

from preflight.job.commands.launchers.builder import OptionBuilder, launcher_builder
from preflight.job.commands.launchers.options import Option, assignments, from_variable, whole_number
from preflight.job.commands.launchers.python import is_interpreter
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.spec import JobSpec

_PROGRAMS = ("torchrun", "accelerate", "deepspeed", "bash", "sh", "singularity", "apptainer")
_ALLOCATIONS = ("SLURM_JOB_ID", "PBS_NODEFILE", "LSB_HOSTS", "PE_HOSTFILE")  # mpirun takes its hosts from these


def read(words: tuple[str, ...], scope: Scope) -> tuple[JobSpec, tuple[str, ...], Scope]:
    """Return the tasks, the command that each one runs, and that command's scope.

    The options differ between MPIs and take up to two values, so the command is found by its look.
    """
    start = next((at for at, word in enumerate(words) if _is_program(word)), len(words))
    own = [part for word in words[:start] for part in (word.split("=", 1) if word.startswith("-") else [word])]
    options = {flag.lstrip("-"): Option(value, f"{flag} ") for flag, value in pairwise(own) if flag.startswith("-")}
    builder = launcher_builder("mpirun", scope)
    _read_ranks(options, builder)
    exported = assignments(value for flag, value in pairwise(own) if flag == "-x")
    return builder.spec(), words[start:], scope.exporting(exported)


def _is_program(word: str) -> bool:
    return is_interpreter(word) or word.endswith((".py", ".sh")) or word in _PROGRAMS


def _first(options: Mapping[str, Option], *names: str) -> Option | None:
    return next((options[name] for name in names if name in options), None)


def _read_ranks(options: Mapping[str, Option], builder: OptionBuilder) -> None:
    total, each = _first(options, "np", "n", "c"), _first(options, "npernode", "N", "ppn")
    if "map-by" in options and (mapping := re.match(r"ppr:(\d+):node", options["map-by"].value)):
        each = Option(mapping[1], "--map-by ")
    ranks, per_node, nodes = whole_number(total), whole_number(each), _nodes(options, builder.scope)
    if ranks and per_node:
        nodes = -(-ranks // per_node)
    if nodes:
        builder.state("launch.nnodes", nodes, "mpirun's hosts")
    else:
        builder.unknown("launch.nnodes", "mpirun takes its hosts from a file or a scheduler")
    if each or (total and nodes == 1):
        builder.read("launch.nproc", each or total)
    elif total and ranks and nodes:  # the first hosts may have more slots, and take more than an even share
        builder.state("launch.nproc", -(-ranks // nodes), builder.what(total), "guessed")
        builder.spellings["launch.nproc"] = lambda value, job: total.line(value * job.launch.nnodes)
    elif tasks := whole_number(from_variable(builder.scope, "SLURM_NTASKS_PER_NODE")):
        builder.state("launch.nproc", tasks, "the tasks of each node", "guessed")
    else:
        builder.unknown("launch.nproc", "mpirun spreads the ranks over its hosts")


def _nodes(options: Mapping[str, Option], scope: Scope) -> int | None:
    if hosts := _first(options, "H", "host", "hosts"):
        return None if "$" in hosts.value else len({host.partition(":")[0] for host in hosts.value.split(",")})
    if hostfile := _first(options, "hostfile", "machinefile", "f"):
        try:
            text = scope.read(hostfile.value)[1]
        except InputError:
            return None
        return len(set(re.findall(r"^[ \t]*([^\s#:]+)", text, re.MULTILINE))) or None
    if any(map(scope.variable, _ALLOCATIONS)):
        return whole_number(from_variable(scope, "SLURM_JOB_NUM_NODES"))
    return 1
