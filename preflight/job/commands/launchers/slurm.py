"""Slurm's options, which `srun`, `sbatch` and `#SBATCH` lines share."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from preflight.job.commands.launchers.builder import OptionBuilder, launcher_builder
from preflight.job.commands.launchers.gpu_types import card_among
from preflight.job.commands.launchers.options import Grammar, Option, assignments, from_variable, whole_number
from preflight.job.scope import Scope, is_unresolved
from preflight.records.allocation import Allocation
from preflight.records.settings import Origin
from preflight.records.spec import JobSpec
from preflight.records.units import GiB, KiB, MiB, TiB, flag_size, flag_time

_SWITCHES = """contiguous disable_status exact exclusive get_user_env hold ignore_pbs immediate kill_on_bad_exit label
    multi_prog nice no_allocate no_kill no_requeue overcommit overlap oversubscribe parsable preserve_env propagate pty
    quiet quit_on_interrupt reboot requeue spread_job test_only unbuffered use_min_nodes verbose x11 container_writable
    container_mount_home no_container_mount_home container_remap_root no_container_remap_root container_entrypoint
    no_container_entrypoint container_readonly"""
_SHORT = {"N": "nodes", "n": "ntasks", "c": "cpus_per_task", "G": "gpus", "D": "chdir", "l": "label", "H": "hold"}
_SHORT |= {"u": "unbuffered", "v": "verbose", "Q": "quiet", "K": "kill_on_bad_exit", "k": "no_kill", "I": "immediate"}
_SHORT |= {"O": "overcommit", "s": "oversubscribe", "E": "preserve_env", "X": "disable_status", "Z": "no_allocate"}
_SHORT |= {"J": "job_name", "C": "constraint", "w": "nodelist", "F": "nodefile", "t": "time"}
_VALUED = ("nodes", "ntasks", "ntasks_per_node", "cpus_per_task", "gpus", "gpus_per_node", "job_name")
SRUN = Grammar(_SWITCHES.split(), _SHORT, _VALUED)
SBATCH = SRUN._replace(switches=(*SRUN.switches, "wait"), short=_SHORT | {"W": "wait"})

_UNITS = {"k": KiB, "": MiB, "m": MiB, "g": GiB, "t": TiB}
_GPU_OPTIONS = ("gres", "gpus_per_node", "gpus_per_task", "gpus", "gpus_per_socket", "tres_per_task")
_VARIABLES = {  # what Slurm sets for an option, and what srun reads in its absence
    "nodes": ("SLURM_JOB_NUM_NODES", "SLURM_NNODES"),
    "ntasks": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "ntasks_per_node": ("SLURM_NTASKS_PER_NODE",),
    "cpus_per_task": ("SLURM_CPUS_PER_TASK",),
    "gpus": ("SLURM_GPUS",),
    "gpus_per_node": ("SLURM_GPUS_PER_NODE",),
    "gpus_per_task": ("SLURM_GPUS_PER_TASK",),
}
_SET_AT_RUN_TIME = """JOB_ID JOBID ARRAY_TASK_ID GPUS_ON_NODE CPUS_ON_NODE JOB_NODELIST NODELIST JOB_GPUS
    JOB_CPUS_PER_NODE"""
_OF_EACH_TASK = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID")  # a batch script itself finds 0 in them


class Layout(NamedTuple):
    """How tasks lie on nodes."""

    nodes: int  # the fewest that it may be
    are_nodes_known: bool
    tasks: int | None  # on the fullest node
    are_tasks_known: bool
    option: Option | None  # the one that gave `tasks`


def layout_of(own: Mapping[str, Option], scope: Scope) -> Layout:
    """Work out the nodes and tasks from the options, and from the variables of an allocation around them."""

    def option(name: str) -> Option | None:
        return own.get(name) or from_variable(scope, _VARIABLES[name][0])

    nodes, total = option("nodes"), option("ntasks")
    each = own.get("ntasks_per_node") or own.get("tasks_per_node")
    if not each and "ntasks" not in own:
        each = option("ntasks_per_node")
    if total and total.value == "$SLURM_NTASKS":  # Slurm works it out from the nodes
        total = None
    tasks, all_tasks = whole_number(each), whole_number(total)
    count, is_known = _nodes(nodes) if nodes else (1, not own.keys() & {"nodelist", "nodefile", "gpus"})
    if all_tasks == 1:
        return Layout(1, True, 1, True, total)
    if tasks and all_tasks and not (nodes and is_known):
        return Layout(-(-all_tasks // tasks), True, tasks, True, each)
    if each:
        return Layout(count, is_known, tasks, True, each)
    if total:  # without a number of nodes, Slurm may spread the tasks over any
        is_known = is_known and bool(nodes)
        return Layout(count, is_known, all_tasks and -(-all_tasks // count), is_known, total)
    return Layout(count, is_known, None if "ntasks_per_gpu" in own else 1, True, None)


def _nodes(option: Option) -> tuple[int, bool]:
    """Return the fewest nodes of `4`, `2-8` or `$N`, and whether that is also the most."""
    least, _, most = option.value.partition("-")
    count = whole_number(option._replace(value=least))
    return count or 1, bool(count) and most in ("", least)


def read_request(program: str, options: Mapping[str, Option], scope: Scope) -> tuple[JobSpec, Scope]:
    """Return what is asked for on each node, and the scope with the variables that Slurm then sets."""
    builder, layout = OptionBuilder(program, scope), layout_of(options, scope)
    lead = "#SBATCH --" if program == "sbatch" else "--"
    builder.spell("resources.memory", f"{lead}mem=", flag_size)
    builder.spell("resources.gpus", f"{lead}gpus-per-node=")
    builder.spell("resources.cpus", f"{lead}cpus-per-task=", lambda cpus: -(-round(cpus) // (layout.tasks or 1)))
    gpus = _read_gpus(options, layout, builder)
    _read_cpus_and_memory(options, layout, gpus, builder)
    _read_time(options, lead, builder)
    if "nodes" in options:
        origin: Origin = "framework" if layout.are_nodes_known else "guessed"
        builder.state("launch.nnodes", layout.nodes, builder.what(options["nodes"]), origin)
    allocation = Allocation(
        nodes=layout.nodes if layout.are_nodes_known else None,
        tasks_per_node=layout.tasks if layout.are_tasks_known else None,
        has_step=program == "srun",
        asks_for_gpus=_asks_for_gpus(options, scope),
    )
    inside = scope.inheriting(_variables(options, layout, gpus, scope))
    inside = inside.inheriting({name: f"${name}" if program == "srun" else "0" for name in _OF_EACH_TASK})
    if "export" in options:
        inside = inside.exporting(assignments(options["export"].value.split(",")))
    if "chdir" in options:
        inside = inside.entering(options["chdir"].value)
    return builder.spec(scheduler="slurm", allocation=allocation), inside


def _asks_for_gpus(options: Mapping[str, Option], scope: Scope) -> bool | None:
    """None where the job may get GPUs without asking: with a whole node, by a feature, or from around it."""
    if any(_is_for_gpus(name, options) for name in _GPU_OPTIONS):
        return True
    has_presets = any(scope.variable(f"SBATCH_{name.upper()}") for name in _GPU_OPTIONS)
    if has_presets or scope.variable("SLURM_JOB_ID") or options.keys() & {"exclusive", "constraint", "jobid"}:
        return None
    return False


def _is_for_gpus(name: str, options: Mapping[str, Option]) -> bool:
    if name not in options:
        return False
    return name.startswith("gpus") or re.search(r"(^|,)(gres[:/])?gpu\b|\$", options[name].value) is not None


def _variables(options: Mapping[str, Option], layout: Layout, gpus: int | None, scope: Scope) -> dict[str, str]:
    names = (f"SLURM_{name}" for name in _SET_AT_RUN_TIME.split())
    variables = {name: f"${name}" for name in names if scope.variable(name) is None}
    variables |= {name: options[key].value for key, names in _VARIABLES.items() if key in options for name in names}
    variables |= {name: str(layout.nodes) if layout.are_nodes_known else f"${name}" for name in _VARIABLES["nodes"]}
    if layout.tasks and layout.option and layout.are_tasks_known and "ntasks" not in options:
        total = str(layout.nodes * layout.tasks) if layout.are_nodes_known else "$SLURM_NTASKS"
        variables |= dict.fromkeys(_VARIABLES["ntasks"], total)
    if "tasks_per_node" in options:
        variables["SLURM_NTASKS_PER_NODE"] = options["tasks_per_node"].value
    if gpus:
        variables["SLURM_GPUS_ON_NODE"] = str(gpus)
    return variables


def _read_gpus(options: Mapping[str, Option], layout: Layout, builder: OptionBuilder) -> int | None:
    asked = {name: options[name] for name in _GPU_OPTIONS if _is_for_gpus(name, options)}
    types = [kind for option in asked.values() for kind in re.findall(r"([A-Za-z0-9][\w.-]*):\d+(?:,|$)", option.value)]
    constraint = options["constraint"].value if "constraint" in options else ""
    features = [] if re.search(r"[|$]", constraint) else re.split(r"[&,]", constraint)  # not a choice of cards
    types = [kind for kind in types if kind != "gpu"]
    if card := card_among([*types, *features]) or next(iter(types), None):
        builder.state(
            "resources.gpu", card, builder.what(next(iter(asked.values())) if types else options["constraint"])
        )
    # `--gpus` alone asks for a total, which one node mostly holds.
    is_even = layout.are_nodes_known or ("nodes" not in options and "ntasks" not in options)
    shares = {"gres": 1, "gpus_per_node": 1, "gpus_per_task": layout.tasks, "gpus": is_even and 1 / layout.nodes}
    return _per_node(builder, "resources.gpus", asked, shares, _gpu_count)


def _read_cpus_and_memory(
    options: Mapping[str, Option], layout: Layout, gpus: int | None, builder: OptionBuilder
) -> None:
    cpus = _per_node(builder, "resources.cpus", options, {"cpus_per_task": layout.tasks, "cpus_per_gpu": gpus}, _count)
    if "exclusive" in options:  # the job gets every CPU of the node
        builder.settings.pop("resources.cpus", None)
        cpus = None
        if gpus:  # and every GPU, which may be more than it asks for
            builder.settings["resources.gpus"] = builder.settings["resources.gpus"]._replace(origin="guessed")
    elif layout.tasks and not any(name.startswith(("cpus_", "gpus", "gres")) for name in options):
        cpus = layout.tasks * (whole_number(from_variable(builder.scope, "SLURM_CPUS_PER_TASK")) or 1)
    shares = {"mem": 1, "mem_per_cpu": cpus, "mem_per_gpu": gpus}
    is_whole_node = any(re.fullmatch(r"(?i)0+[KMGT]?B?", options[name].value) for name in shares if name in options)
    if not is_whole_node:
        _per_node(builder, "resources.memory", options, shares, _size)


def _read_time(options: Mapping[str, Option], lead: str, builder: OptionBuilder) -> None:
    """A job that asks to be signalled before its end may save then, so no failure rests on its limit."""
    option = options.get("time")
    is_limit = option and not re.fullmatch(r"(?i)[-0:]+|-1|unlimited|infinite|.*\$.*", option.value)
    if is_limit and builder.read("resources.time", option, _seconds) and "signal" in options:
        builder.settings["resources.time"] = builder.settings["resources.time"]._replace(origin="guessed")
    builder.spell("resources.time", option.lead if option else f"{lead}time=", flag_time)


def _seconds(text: str) -> int:
    """A bare number is minutes. After a number of days, the first is hours."""
    match = re.fullmatch(r"(?:(\d{1,5})-)?(\d{1,7}(?::\d{1,5}){0,2})", text.strip())
    if not match:
        raise ValueError("minutes, or a time such as 12:00:00 or 2-00:00:00")
    numbers = [int(number) for number in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(numbers) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units, strict=False))


def _per_node(
    builder: OptionBuilder,
    key: str,
    options: Mapping[str, Option],
    shares: Mapping[str, float | None],
    parse: Callable[[str], int],
) -> int | None:
    """Read the first of these options that is given. `shares` says how many times a node gets each."""
    name = next((name for name in shares if name in options), None)
    if name is None:
        return None
    option, times = options[name], shares[name]
    if not times:
        builder.unknown(key, f"{builder.what(option)} depends on what Slurm grants")
        return None
    if not builder.read(key, option, lambda text: int(-(-parse(text) * times // 1))):
        return None
    builder.spell(key, option.lead, lambda value: _written(key, name, option, int(-(-value // times))))
    return int(builder.value(key))


def _written(key: str, name: str, option: Option, amount: int) -> str:
    """Write a new amount as the option had the old one."""
    if key == "resources.memory":
        return flag_size(amount)
    kind = option.value.rpartition(":")[0] if "," not in option.value else ""
    if key == "resources.gpus" and (kind or name == "gres"):
        return f"{kind or 'gpu'}:{amount}"
    return str(amount)


def _count(text: str) -> int:
    if (count := whole_number(Option(text, ""))) is None:
        raise ValueError("a whole number")
    return count


def _gpu_count(text: str) -> int:
    """Count the GPUs of `4`, `a100:4`, `gpu` or `gpu:a100:4,nvme:100`."""
    items = [item.removeprefix("gres:").removeprefix("gres/") for item in text.split(",")]
    gpus = [item for item in items if re.match(r"gpu\b", item)] or items
    total = 0
    for last in (item.rpartition(":")[2] for item in gpus):
        is_a_name = last[:1].isalpha() or (":" in text and not last.isdigit())
        total += 1 if is_a_name else _count(last)
    return total


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15})([kmgt]?)b?", text.strip().lower())
    if not match:
        raise ValueError("a whole number with K, M, G or T, such as 64G")
    return int(match[1]) * _UNITS[match[2]]


def read_tasks(options: Mapping[str, Option], scope: Scope) -> JobSpec:
    """Return the tasks of an `srun`, which are the ranks where no launcher follows."""
    builder, layout = launcher_builder("srun", scope), layout_of(options, scope)
    builder.state("launch.nnodes", layout.nodes, "srun's nodes", "stated" if layout.are_nodes_known else "guessed")
    option = layout.option
    if option is None or option.value == "1":  # one task may start the ranks by itself
        return builder.spec()
    if layout.tasks is None or is_unresolved(option.value):
        builder.unknown("launch.nproc", f"{builder.what(option)} is {option.value}")
    elif layout.tasks > 1:
        origin: Origin = "stated" if layout.are_tasks_known else "guessed"
        builder.state("launch.nproc", layout.tasks, builder.what(option), origin)
    is_total = "node" not in option.lead.lower()
    if not option.lead.startswith("-"):  # a variable, which an option of sbatch has set
        directive = "#SBATCH " if scope.file else ""
        option = Option("", directive + ("--ntasks=" if is_total else "--ntasks-per-node="))
    builder.spellings["launch.nproc"] = lambda value, job: option.line(value * job.launch.nnodes if is_total else value)
    return builder.spec()
