"""The `deepspeed` launcher."""

import re
from collections.abc import Mapping, Sequence

from preflight.job.commands.launchers.builder import (
    DEFAULT_PORT,
    LauncherReading,
    OptionBuilder,
    launcher_builder,
    program_of,
)
from preflight.job.commands.launchers.options import Grammar, Option, scan, whole_number
from preflight.job.scope import Scope, is_unresolved
from preflight.records.errors import InputError
from preflight.records.gpu import MAX_GPUS

DEFAULT_HOSTFILE = "/job/hostfile"

_SWITCHES = ("module", "no_python", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid", "quiet")
_VALUED = ("hostfile", "include", "exclude", "num_nodes", "num_gpus", "master_addr", "master_port", "node_rank")
GRAMMAR = Grammar(
    (*_SWITCHES, "elastic_training", "bind_cores_to_rank"),
    {"H": "hostfile", "i": "include", "e": "exclude", "q": "quiet"},
    (*_SWITCHES, *_VALUED),
)


def read(words: Sequence[str], scope: Scope) -> LauncherReading:
    """Read the words after `deepspeed`."""
    scanned = scan(words, GRAMMAR)
    options = {name: option for name, option in scanned.options.items() if option.value != "-1"}  # its "not given"
    builder = launcher_builder("deepspeed", scope)
    builder.spell("launch.nproc", "--num_gpus=")
    builder.spell("launch.master_port", "--master_port=")
    if "hostfile" not in options and scope.is_local and scope.find(DEFAULT_HOSTFILE):
        options["hostfile"] = Option(DEFAULT_HOSTFILE, "--hostfile=")
    _read_hostfile(options.get("hostfile"), builder)
    if scanned.unresolved:
        builder.state("launch.nnodes", builder.value("launch.nnodes") or 1, scanned.unresolved, "guessed")
        builder.unknown("launch.nproc", f"deepspeed takes options from {scanned.unresolved}")
    _read_gpus(options, builder)
    builder.assume("launch.nproc", "auto")
    builder.read("launch.nnodes", options.get("num_nodes"))
    builder.read("launch.node_rank", options.get("node_rank"))
    if "hostfile" in options:  # one node always meets at 127.0.0.1
        builder.read("launch.master_addr", options.get("master_addr"))
    builder.read("launch.master_port", options.get("master_port"))
    if "master_port" not in options and not scanned.unresolved:
        builder.assume("launch.master_port", DEFAULT_PORT)
    # On several nodes, only pdsh goes through the part of DeepSpeed that adds the flag.
    runner = options["launcher"].value.lower() if "launcher" in options else "pdsh"
    starts_directly = runner != "pdsh" and bool(options.keys() & {"hostfile", "force_multi"})
    flag = None if "no_local_rank" in options or starts_directly else "--local_rank"
    return LauncherReading(
        builder.spec(), program_of(scanned.rest, "module" in options), "no_python" not in options, flag
    )


def _read_hostfile(option: Option | None, builder: OptionBuilder) -> None:
    if option is None:
        return
    try:
        path, text = builder.scope.read(option.value)
    except InputError:
        builder.unknown("launch.nnodes", f"the hostfile is {option.value}")
        return
    if slots := re.findall(r"^[ \t]*[^\s#]+[ \t]+slots=([1-9]\d{0,3})\b", text, re.MULTILINE):
        builder.state("launch.nnodes", len(slots), path)
        builder.state("launch.nproc", max(map(int, slots)), path)


def _read_gpus(options: Mapping[str, Option], builder: OptionBuilder) -> None:
    """Each of these options makes deepspeed replace CUDA_VISIBLE_DEVICES."""
    count = options.get("num_gpus") or options.get("num_accelerators")
    if builder.read("launch.nproc", count) and count:
        ids = map(str, range(min(whole_number(count) or 0, MAX_GPUS)))
        builder.state("launch.env", {"CUDA_VISIBLE_DEVICES": ",".join(ids)}, builder.what(count))
    elif include := options.get("include"):
        _read_include(include, builder)
    elif exclude := options.get("exclude"):
        builder.unknown("launch.nproc", f"{builder.what(exclude)} leaves some GPUs out")


def _read_include(option: Option, builder: OptionBuilder) -> None:
    """`host:0,1@other:0,1`"""
    what, nodes = builder.what(option), option.value.split("@")
    if is_unresolved(option.value):
        builder.unknown("launch.nproc", f"{what} is {option.value}")
        if not option.value.startswith("localhost:"):
            builder.state("launch.nnodes", len(nodes), what, "guessed")
        return
    builder.state("launch.nnodes", len(nodes), what)
    if gpus := list(dict.fromkeys(filter(None, nodes[0].partition(":")[2].split(",")))):
        builder.state("launch.nproc", len(gpus), what)
        builder.state("launch.env", {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}, what)

    def first_gpus(count: int) -> str:
        ids = ",".join(gpus[:count] if count <= len(gpus) else map(str, range(count)))
        return "@".join(f"{node.partition(':')[0]}:{ids}" for node in nodes)

    builder.spell("launch.nproc", option.lead, first_gpus)
