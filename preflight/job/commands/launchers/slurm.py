"""Slurm's options, which `srun`, `sbatch` and `#SBATCH` lines share."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from preflight.job.commands.launchers.builder import OptionBuilder, launcher_builder
from preflight.job.commands.launchers.options import Grammar, Option, assignments, from_variable, whole_number
from preflight.job.scope import Scope, is_unresolved
from preflight.records.spec import JobSpec
from preflight.records.units import GiB, KiB, MiB, TiB, flag_size

_SWITCHES = """contiguous disable_status exact exclusive get_user_env hold ignore_pbs immediate kill_on_bad_exit label
    multi_prog nice no_allocate no_kill no_requeue overcommit overlap oversubscribe parsable preserve_env propagate pty
    quiet quit_on_interrupt reboot requeue spread_job test_only unbuffered use_min_nodes verbose x11 container_writable
    container_mount_home no_container_mount_home container_remap_root no_container_remap_root container_entrypoint
    no_container_entrypoint container_readonly"""
_SHORT = {"N": "nodes", "n": "ntasks", "c": "cpus_per_task", "G": "gpus", "D": "chdir", "l": "label", "H": "hold"}
_SHORT |= {"u": "unbuffered", "v": "verbose", "Q": "quiet", "K": "kill_on_bad_exit", "k": "no_kill", "I": "immediate"}
_SHORT |= {"O": "overcommit", "s": "oversubscribe", "E": "preserve_env", "X": "disable_status", "Z": "no_allocate"}
_SHORT |= {"J": "job_name"}
_VALUED = ("nodes", "ntasks", "ntasks_per_node", "cpus_per_task", "gpus", "gpus_per_node", "job_name")
SRUN = Grammar(_SWITCHES.split(), _SHORT, _VALUED)
SBATCH = SRUN._replace(switches=(*SRUN.switches, "wait"), short=_SHORT | {"W": "wait"})

_UNITS = {"k": KiB, "": MiB, "m": MiB, "g": GiB, "t": TiB}
_VARIABLES = {  # what Slurm sets for an option, and what srun reads in its absence
    "nodes": ("SLURM_JOB_NUM_NODES", "SLURM_NNODES"),
    "ntasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "ntasks_per_node": ("SLURM_NTASKS_PER_NODE",),
    "cpus_per_task": ("SLURM_CPUS_PER_TASK",),
    "gpus": ("SLURM_GPUS",),
    "gpus_per_node": ("SLURM_GPUS_PER_NODE",),
    "gpus_per_task": ("SLURM_GPUS_PER_TASK",),
}
_SET_AT_RUN_TIME = """JOB_ID JOBID PROCID NODEID LOCALID ARRAY_TASK_ID GPUS_ON_NODE CPUS_ON_NODE JOB_NODELIST NODELIST
    JOB_GPUS JOB_CPUS_PER_NODE"""


class Layout(NamedTuple):
    nodes: int | None
    tasks: int | None  # on the fullest node
    is_certain: bool  # false where Slurm may spread the tasks over any number of nodes
    option: Option | None  # the one that gave `tasks`


def _layout(own: Mapping[str, Option], scope: Scope) -> Layout:
    def option(name: str) -> Option | None:
        variable = _VARIABLES[name][0]
        return own.get(name) or (None if scope.variable(variable) == f"${variable}" else from_variable(scope, variable))

    nodes, total = option("nodes"), option("ntasks")
    count = whole_number(nodes._replace(value=nodes.value.partition("-")[0])) if nodes else 1
    each = own.get("ntasks_per_node") or own.get("tasks_per_node")
    each = each or (None if "ntasks" in own else option("ntasks_per_node"))
    tasks, all_tasks = whole_number(each), whole_number(total)
    if each:
        return Layout(-(-all_tasks // tasks) if tasks and all_tasks and not nodes else count, tasks, True, each)
    if total:
        return Layout(
            count, -(-all_tasks // count) if all_tasks and count else None, bool(nodes) or all_tasks == 1, total
        )
    return Layout(count, None if "ntasks_per_gpu" in own else 1, True, None)


def read_request(program: str, options: Mapping[str, Option], scope: Scope) -> tuple[JobSpec, Scope]:
    """What is asked for on each node, and the scope with the variables that Slurm then sets."""
    builder = OptionBuilder(program, scope)
    layout = _layout(options, scope)
    lead = "#SBATCH --" if program == "sbatch" else "--"
    builder.spell("resources.memory", f"{lead}mem=", flag_size)
    builder.spell("resources.gpus", f"{lead}gpus-per-node=")
    builder.spell("resources.cpus", f"{lead}cpus-per-task=", lambda cpus: -(-round(cpus) // (layout.tasks or 1)))
    gpus = _read_gpus(options, layout, builder)
    cpus = _per_node(builder, "resources.cpus", options, {"cpus_per_task": layout.tasks, "cpus_per_gpu": gpus})
    if "exclusive" in options:  # the job gets every CPU of the node
        builder.settings.pop("resources.cpus", None)
        cpus = None
        if gpus:  # and every GPU, which may be more than it asks for
            builder.settings["resources.gpus"] = builder.settings["resources.gpus"]._replace(origin="guessed")
    elif not any(name.startswith(("cpus_", "gpus", "gres")) for name in options):
        cpus = whole_number(from_variable(scope, "SLURM_CPUS_PER_TASK")) or 1
        cpus = layout.tasks and cpus * layout.tasks
    _per_node(builder, "resources.memory", options, {"mem": 1, "mem_per_cpu": cpus, "mem_per_gpu": gpus})
    if "nodes" in options and layout.nodes:
        builder.state("launch.nnodes", layout.nodes, builder.what(options["nodes"]), "framework")
    scope = scope.inheriting(_variables(options, layout, gpus, scope))
    if "export" in options:
        scope = scope.exporting(assignments(options["export"].value.split(",")))
    return builder.spec(scheduler="slurm"), scope.entering(options["chdir"].value) if "chdir" in options else scope


def _variables(options: Mapping[str, Option], layout: Layout, gpus: int | None, scope: Scope) -> dict[str, str]:
    names = (f"SLURM_{name}" for name in _SET_AT_RUN_TIME.split())
    variables = {name: f"${name}" for name in names if scope.variable(name) is None}
    variables |= {name: options[key].value for key, names in _VARIABLES.items() if key in options for name in names}
    if layout.nodes:
        variables |= dict.fromkeys(_VARIABLES["nodes"], str(layout.nodes))
    if layout.nodes and layout.tasks and layout.option and layout.is_certain and "ntasks" not in options:
        variables |= dict.fromkeys(_VARIABLES["ntasks"], str(layout.nodes * layout.tasks))
    if not layout.is_certain:
        variables |= {name: f"${name}" for name in _VARIABLES["nodes"]}
    if "tasks_per_node" in options:
        variables["SLURM_NTASKS_PER_NODE"] = options["tasks_per_node"].value
    return variables | ({"SLURM_GPUS_ON_NODE": str(gpus)} if gpus else {})


def _read_gpus(options: Mapping[str, Option], layout: Layout, builder: OptionBuilder) -> int | None:
    shares: dict[str, float | None] = {"gres": 1, "gpus_per_node": 1, "gpus_per_task": layout.tasks}
    shares["gpus"] = 1 / layout.nodes if layout.nodes else None
    if "gres" in options and not re.search(r"(^|,)(gres[:/])?gpu\b|\$", options["gres"].value):
        del shares["gres"]
    return _per_node(builder, "resources.gpus", options, shares)


def _per_node(
    builder: OptionBuilder, key: str, options: Mapping[str, Option], shares: Mapping[str, float | None]
) -> int | None:
    """Reads the first of these options that is given. `shares` says how many times a node gets each."""
    name = next((name for name in shares if name in options), None)
    if name is None:
        return None
    option, times = options[name], shares[name]
    is_memory = key == "resources.memory"
    if is_memory and re.fullmatch(r"0+[KMGT]?B?", option.value, re.IGNORECASE):  # all that the node has
        return None
    if not times:
        builder.unknown(key, f"{builder.what(option)} depends on what Slurm grants")
        return None
    parse = _size if is_memory else _gpu_count if key == "resources.gpus" else _count
    if not builder.read(key, option, lambda text: int(-(-parse(text) * times // 1))):
        return None
    kind = option.value.rpartition(":")[0] if key == "resources.gpus" and "," not in option.value else ""

    def written(value: float) -> str:
        each = int(-(-value // times))
        return flag_size(each) if is_memory else f"{kind or 'gpu'}:{each}" if kind or name == "gres" else str(each)

    builder.spell(key, option.lead, written)
    return int(builder.settings[key].value)


def _count(text: str) -> int:
    if (count := whole_number(Option(text, ""))) is None:
        raise ValueError("a whole number")
    return count


def _gpu_count(text: str) -> int:
    """`4`, `a100:4`, `gpu`, `gpu:a100:4,nvme:100`"""
    items = [item.removeprefix("gres:").removeprefix("gres/") for item in text.split(",")]
    lasts = [item.rpartition(":")[2] for item in [item for item in items if re.match(r"gpu\b", item)] or items]
    return sum(1 if last[:1].isalpha() or (":" in text and not last.isdigit()) else _count(last) for last in lasts)


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15})([kmgt]?)b?", text.strip().lower())
    if not match:
        raise ValueError("a whole number with K, M, G or T, such as 64G")
    return int(match[1]) * _UNITS[match[2]]


def read_tasks(options: Mapping[str, Option], scope: Scope) -> JobSpec:
    """The tasks of an `srun`, which are the ranks where no launcher follows."""
    builder = launcher_builder("srun", scope)
    layout = _layout(options, scope)
    if layout.nodes:
        builder.state("launch.nnodes", layout.nodes, "srun's nodes", "stated" if layout.is_certain else "guessed")
    if layout.option is None or layout.option.value == "1":  # one task may start the ranks by itself
        return builder.spec()
    if layout.tasks is None or is_unresolved(layout.option.value):
        builder.unknown("launch.nproc", f"{builder.what(layout.option)} is {layout.option.value}")
    elif layout.tasks > 1:
        builder.state(
            "launch.nproc", layout.tasks, builder.what(layout.option), "stated" if layout.is_certain else "guessed"
        )
    option = layout.option
    is_total = "node" not in option.lead.lower()
    if not option.lead.startswith("-"):
        option = Option("", ("#SBATCH " if scope.file else "") + ("--ntasks=" if is_total else "--ntasks-per-node="))
    builder.spellings["launch.nproc"] = lambda value, job: option.line(value * job.launch.nnodes if is_total else value)
    return builder.spec()
