"""`torchrun`, which is `python -m torch.distributed.run`, and the older `python -m torch.distributed.launch`."""

from collections.abc import Mapping, Sequence

from preflight.job.commands.launchers.builder import (
    DEFAULT_PORT,
    FREE_PORT,
    LauncherReading,
    OptionBuilder,
    launcher_builder,
    program_of,
)
from preflight.job.commands.launchers.options import Grammar, Option, Scanned, from_variable, scan, whole_number
from preflight.job.scope import Scope, is_unresolved
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Setting
from preflight.records.spec import Rule

C10D_PORT = 29400

_SWITCHES = ("standalone", "module", "no_python", "run_path", "virtual_local_rank", "use_env", "help")
_RENDEZVOUS = ("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf")
VALUED = ("nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port", "start_method", "role", *_RENDEZVOUS)
GRAMMAR = Grammar(_SWITCHES, {"m": "module", "h": "help"}, (*_SWITCHES, *VALUED))


def read(words: Sequence[str], scope: Scope) -> LauncherReading:
    """Read the words after `torchrun`."""
    return read_scanned(scan(words, GRAMMAR), launcher_builder("torchrun", scope))


def read_legacy(words: Sequence[str], scope: Scope) -> LauncherReading:
    """Read the words after `python -m torch.distributed.launch`, which tells each rank its number by a flag."""
    scanned = scan(words, GRAMMAR)
    launch = read_scanned(scanned, launcher_builder("torch.distributed.launch", scope))
    return launch if "use_env" in scanned.options else launch._replace(local_rank_flag="--local-rank")


def read_scanned(scanned: Scanned, builder: OptionBuilder) -> LauncherReading:
    """Read torchrun's options, also for the launchers that hand theirs to it."""
    presets = {name: from_variable(builder.scope, f"PET_{name.upper()}") for name in GRAMMAR.shortened}
    options = {name: option for name, option in presets.items() if option} | scanned.options
    if scanned.unresolved and "nproc_per_node" not in options:
        builder.unknown("launch.nproc", f"{builder.program} takes options from {scanned.unresolved}")
    if scanned.unresolved and "nnodes" not in options and "standalone" not in options:
        builder.state("launch.nnodes", 1, scanned.unresolved, "guessed")
    builder.rules += _read_ranks(options, builder)
    if not scanned.unresolved or "master_port" in options or "rdzv_endpoint" in options:
        _read_rendezvous(options, builder)
    if _is_on(options, "run_path"):  # otherwise each rank is a fresh interpreter, whatever the start method
        builder.read("launch.start_method", options.get("start_method"))
    builder.assume("launch.start_method", "spawn" if _is_on(options, "run_path") else "exec")
    program = program_of(scanned.rest, _is_on(options, "module"))
    return LauncherReading(builder.spec(), program, uses_python=not _is_on(options, "no_python"))


def _is_on(options: Mapping[str, Option], name: str) -> bool:
    return bool(whole_number(options.get(name)))


def _read_ranks(options: Mapping[str, Option], builder: OptionBuilder) -> tuple[Rule, ...]:
    builder.spell("launch.nproc", "--nproc_per_node=")  # the one spelling that every release takes
    builder.spell("launch.nnodes", "--nnodes=")
    count = options.get("nproc_per_node")
    builder.read("launch.nproc", count, lambda text: "auto" if text in ("cpu", "xpu", "npu") else text)
    builder.assume("launch.nproc", 1)
    _read_nodes(options.get("nnodes"), builder)
    if count is None or count.value not in ("cpu", "auto"):
        return ()
    source = builder.settings["launch.nproc"].source

    def one_per_cpu(job: Job, machine: Machine) -> Mapping[str, Setting]:
        has_gpus = machine.visible_gpus != () or machine.accelerator
        if not machine.cpus or (count.value == "auto" and has_gpus):
            return {}
        return {"launch.nproc": Setting(max(1, int(machine.cpus)), "guessed", source.with_remark("one per CPU"))}

    return (one_per_cpu,)


def _read_nodes(nodes: Option | None, builder: OptionBuilder) -> None:
    """An elastic job, `MIN:MAX`, may run on any number between them. We take the least, as a guess."""
    if nodes is None:
        builder.assume("launch.nnodes", 1)
        return
    least, _, most = nodes.value.partition(":")
    if builder.read("launch.nnodes", nodes, lambda text: least) and most not in ("", least):
        builder.state("launch.nnodes", builder.value("launch.nnodes"), builder.what(nodes), "guessed")


def _read_rendezvous(options: Mapping[str, Option], builder: OptionBuilder) -> None:
    backend = options["rdzv_backend"].value if "rdzv_backend" in options else "static"
    endpoint = options.get("rdzv_endpoint")
    if _is_on(options, "standalone"):
        builder.state("launch.master_port", FREE_PORT, builder.what(options["standalone"]))
        return
    builder.read("launch.rendezvous", options.get("rdzv_backend"))
    if backend == "static":
        builder.read("launch.node_rank", options.get("node_rank"))
        if "node_rank" not in options and builder.value("launch.nnodes") != 1:
            builder.assume("launch.node_rank", 0)
    if backend == "static" and not (endpoint and endpoint.value):
        _read_master(options, builder)
    elif backend in ("static", "c10d"):  # any other backend meets at a server of its own
        _read_endpoint(endpoint or Option("", "--rdzv_endpoint="), builder, C10D_PORT if backend == "c10d" else None)


def _read_master(options: Mapping[str, Option], builder: OptionBuilder) -> None:
    builder.spell("launch.master_addr", "--master_addr=")
    builder.spell("launch.master_port", "--master_port=")
    for name, default in (("master_addr", "127.0.0.1"), ("master_port", DEFAULT_PORT)):
        if name in options:
            builder.read(f"launch.{name}", options[name])
        else:
            builder.assume(f"launch.{name}", default)


def _read_endpoint(endpoint: Option, builder: OptionBuilder, default_port: int | None) -> None:
    host, colon, port = endpoint.value.rpartition(":")
    if not colon or endpoint.value.endswith("]"):
        host, port = endpoint.value, ""
    if host:
        builder.read("launch.master_addr", endpoint._replace(value=host.strip("[]")))
    else:
        builder.assume("launch.master_addr", "localhost")
    if port:
        builder.read("launch.master_port", endpoint._replace(value=port))
    elif default_port and not is_unresolved(host):
        builder.assume("launch.master_port", default_port)

    def line(new_host: object, new_port: object) -> str:
        text = f"{new_host}:{new_port}" if new_port != "" else str(new_host)
        return f'{endpoint.lead}"{text}"' if is_unresolved(text) else endpoint.line(text)

    builder.spellings["launch.master_addr"] = lambda value, job: line(value, port)
    builder.spellings["launch.master_port"] = lambda value, job: line(host or "localhost", value)
