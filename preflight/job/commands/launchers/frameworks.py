"""The commands of training frameworks. Here is only how each starts its ranks; its dialect reads the rest."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from preflight.inputs import scalars
from preflight.inputs.documents import parse_document
from preflight.job.commands.launchers import accelerate, python, torchrun
from preflight.job.commands.launchers.builder import FREE_PORT, LauncherReading, Subcommand, launcher_builder
from preflight.job.commands.launchers.options import Option, take_options
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.spec import JobSpec

_ONE_NODE = {"launch.nnodes": 1, "launch.node_rank": 0, "launch.master_addr": "127.0.0.1"}
_TRL_EIGHT_RANKS = ("--num_processes=8", "--mixed_precision=bf16")
_TRL_CONFIGS = {  # the accelerate configs inside the package, as options
    "single_gpu": ("--num_processes=1", "--mixed_precision=bf16"),
    "multi_gpu": ("--multi_gpu", *_TRL_EIGHT_RANKS),
    **{f"fsdp{version}": ("--use_fsdp", f"--fsdp_version={version}", *_TRL_EIGHT_RANKS) for version in (1, 2)},
    **{f"zero{stage}": ("--use_deepspeed", f"--zero_stage={stage}", *_TRL_EIGHT_RANKS) for stage in (1, 2, 3)},
}
_TRL_ACCELERATE_OPTIONS = (*accelerate.TOPOLOGY, "accelerate_config", "config_file", "mixed_precision")


def read_plain(call: Subcommand, scope: Scope) -> LauncherReading:
    """Read a command whose own settings choose its ranks, such as `litgpt` or `yolo`."""
    return _launch(JobSpec(), call)


def _launch(spec: JobSpec, call: Subcommand) -> LauncherReading:
    return LauncherReading(spec, (call.program, call.name, *call.words), uses_python=False, subcommand=call)


def read_llamafactory(call: Subcommand, scope: Scope) -> LauncherReading:
    """Read `llamafactory-cli train`, which starts torchrun on every visible GPU."""
    builder = launcher_builder("llamafactory-cli", scope)
    builder.read_launch_variables({"launch.nproc": "auto", "launch.master_port": FREE_PORT, **_ONE_NODE})
    if scope.variable("RDZV_ID"):  # an elastic launch, whose rendezvous numbers the nodes
        builder.settings.pop("launch.node_rank", None)
    return LauncherReading(builder.spec(), ("-m", "llamafactory.launcher", *call.words))


def read_with_variables(call: Subcommand, scope: Scope) -> LauncherReading:
    """Read ms-swift's or XTuner's command, which starts torchrun only if NPROC_PER_NODE or NNODES is set."""
    if not scope.variable("NPROC_PER_NODE") and not scope.variable("NNODES"):
        builder = launcher_builder("none", scope)
        builder.spell("launch.nproc", "NPROC_PER_NODE=")
        return _launch(builder.spec(), call)
    builder = launcher_builder(call.program, scope)
    builder.read_launch_variables({"launch.nproc": 1, **_ONE_NODE})
    return _launch(builder.spec(), call)


def read_axolotl(call: Subcommand, scope: Scope) -> LauncherReading:
    """Read `axolotl train CONFIG [--launcher NAME] [--KEY VALUE ...] [-- LAUNCHER OPTIONS]`."""
    split = call.words.index("--") if "--" in call.words else len(call.words)
    taken, own = take_options(call.words[:split], ("launcher", "num_processes", "main_process_port"))
    options = call.words[split + 1 :]
    launcher = taken.pop("launcher", Option("accelerate", "")).value
    program = ("-m", "axolotl.cli.train", *own)
    if launcher == "python":
        return python.read(program, scope)
    if launcher != "torchrun":
        return accelerate.read([*_as_words(taken), *options, *program], scope)
    if any("--rdzv_endpoint" in word for word in options):
        options = ("--rdzv_backend=c10d", *options)
    return torchrun.read([*options, *program], scope)


def _as_words(options: dict[str, Option]) -> list[str]:
    return [f"--{name}={option.value}" for name, option in options.items()]


def read_trl(call: Subcommand, scope: Scope) -> LauncherReading:
    """Read `trl sft` and its kind. What the trainer does not know, in flags or in `--config`, goes to a launcher."""
    names = (*_TRL_ACCELERATE_OPTIONS, *torchrun.VALUED)
    given, own = take_options(call.words, names)
    options = _in_config(own, names, scope) | given
    program = ["-m", f"trl.scripts.{call.name}", *own]
    if options and not options.keys() & _TRL_ACCELERATE_OPTIONS:
        launch = torchrun.read([*_as_words({"nproc_per_node": Option("auto", "")} | options), *program], scope)
    else:
        config = options.pop("accelerate_config", None)
        presets = _TRL_CONFIGS.get(config.value, (f"--config_file={config.value}",)) if config else ()
        launch = accelerate.read([*presets, *_as_words(options), *program], scope)
    return launch._replace(subcommand=call._replace(words=own))


def _in_config(words: Sequence[str], names: Collection[str], scope: Scope) -> dict[str, Option]:
    """Return the options of these names in the file that `--config` names."""
    data = None
    if config := take_options(words, ("config",))[0].get("config"):
        with suppress(InputError):  # the reader of the config reports it
            place, text = scope.read(config.value)
            data = parse_document(text, place).data
    if not isinstance(data, dict):
        return {}
    return {name: Option(scalars.text(data[name]), "") for name in names if isinstance(data.get(name), str | int)}


def read_mim(call: Subcommand, scope: Scope) -> LauncherReading:
    """Read `mim train PACKAGE CONFIG [--launcher NAME] [--gpus N]`."""
    options, own = take_options(call.words, ("launcher", "gpus", "gpus_per_node", "port", "partition", "srun_args"))
    launcher = options["launcher"].value if "launcher" in options else "none"
    builder = launcher_builder("none" if launcher == "none" else "mim", scope)
    if launcher == "pytorch":
        builder.read("launch.nproc", options.get("gpus"))
        builder.read("launch.master_port", options.get("port"))
    elif launcher == "slurm":
        builder.read("launch.nproc", options.get("gpus_per_node"))
        builder.unknown("launch.nnodes", "mim leaves the nodes to Slurm")
    spec = builder.spec(scheduler="slurm" if launcher == "slurm" else None)
    return _launch(spec, call._replace(words=own))
