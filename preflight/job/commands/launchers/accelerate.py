"""`accelerate launch`. Its options are laid over its config file, and the dialect of that file reads the whole."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.inputs import scalars
from preflight.inputs.documents import Document
from preflight.job.builder import in_doubt
from preflight.job.commands.launchers.builder import (
    DEFAULT_PORT,
    LauncherReading,
    OptionBuilder,
    launcher_builder,
    program_of,
)
from preflight.job.commands.launchers.options import Grammar, Option, scan, whole_number
from preflight.job.configs import load_named, read_named
from preflight.job.merge import merge
from preflight.job.scope import Scope, is_unresolved
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Note, Setting
from preflight.records.source import Source
from preflight.records.spec import JobSpec

_KINDS = {"multi_gpu": "MULTI_GPU", "use_fsdp": "FSDP", "use_deepspeed": "DEEPSPEED", "use_megatron_lm": "MEGATRON_LM"}
_SWITCHES = """cpu tpu quiet debug help module no_python same_network enable_cpu_affinity use_parallelism_config
    dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation tpu_cluster no_tpu_cluster tpu_use_sudo
    downcast_bf16 fp8_use_autocast_during_eval ipex use_xpu use_mps_device"""
GRAMMAR = Grammar((*_KINDS, *_SWITCHES.split()), {"m": "module", "q": "quiet", "h": "help"})

TOPOLOGY = {  # options, which the file has under the same names, and the job keys that they give
    "num_processes": "launch.nproc",
    "num_machines": "launch.nnodes",
    "machine_rank": "launch.node_rank",
    "main_process_ip": "launch.master_addr",
    "main_process_port": "launch.master_port",
    "gpu_ids": "launch.env",
}
_SECTIONS = {  # where the config file keeps an option, by the start of its name
    "fsdp_config": ("fsdp_",),
    "deepspeed_config": ("zero", "offload_", "deepspeed_", "gradient_accumulation_steps"),
    "dynamo_config": ("dynamo_",),
    "megatron_lm_config": ("megatron_lm_",),
    "parallelism_config": ("parallelism_config_",),
}
_PRECISIONS = {"fp32": "no", "bf16-mixed": "bf16", "fp16-mixed": "fp16"}


def read(words: Sequence[str], scope: Scope) -> LauncherReading:
    """Read the words after `accelerate launch`."""
    scanned = scan(words, GRAMMAR)
    options, builder = scanned.options, launcher_builder("accelerate", scope)
    path = _config_path(options, scope)
    document, notes = load_named(path, scope) if path else (None, ())
    builder.notes += notes
    config = _with_options(document.data if document and isinstance(document.data, dict) else {}, options)
    _set_aside_unknown(config, builder)
    hidden = scanned.unresolved or (None if document else path)
    if hidden:
        _read_hidden(hidden, config, builder)
    elif not path and not options.keys() & _KINDS.keys():
        builder.rules.append(_one_gpu_is_one_rank)
    spec = _with_options_as_sources(_read_config(config, document, scope), options, builder)
    if config.get("main_process_port") is None and config.get("distributed_type") != "NO":
        builder.assume("launch.master_port", DEFAULT_PORT)
    _spell(options, config, builder, has_file=document is not None)
    if "multi_gpu" in options and whole_number(options.get("num_processes")) == 1:
        text = scope.located("accelerate refuses --multi_gpu with one process")
        builder.notes.append(Note(text, "remove --multi_gpu"))
    spec = merge(in_doubt(spec) if hidden else spec, builder.spec())
    spec = replace(spec, spellings={**spec.spellings, **builder.spellings})
    return LauncherReading(spec, program_of(scanned.rest, "module" in options), "no_python" not in options)


def _config_path(options: Mapping[str, Option], scope: Scope) -> str | None:
    if "config_file" in options:
        return options["config_file"].value
    if not scope.is_local or "cpu" in options:
        return None
    cache = scope.variable("XDG_CACHE_HOME") or os.path.join(scope.variable("HOME") or "~", ".cache")
    home = scope.variable("HF_HOME") or os.path.join(cache, "huggingface")
    return scope.find(os.path.join(home, "accelerate", "default_config.yaml"))


def _with_options(in_file: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, Any]:
    config = dict(in_file)
    for name, option in options.items():
        section = next((section for section, starts in _SECTIONS.items() if name.startswith(starts)), None)
        if name in _KINDS:
            config["distributed_type"] = _KINDS[name]
        elif name in TOPOLOGY or name in ("mixed_precision", "rdzv_backend"):
            config[name] = option.value
        elif section:
            old = config.get(section)
            config[section] = (old if isinstance(old, dict) else {}) | {name: option.value}
    if "cpu" in options:
        config |= {"use_cpu": True, "distributed_type": "NO"}
    return config


def _set_aside_unknown(config: dict[str, Any], builder: OptionBuilder) -> None:
    """Take out the counts and addresses that only the run will know, and a rank that the rendezvous ignores."""
    if config.get("rdzv_backend") not in (None, "static"):
        config.pop("machine_rank", None)
    for name, key in TOPOLOGY.items():
        if isinstance(written := config.get(name), str) and is_unresolved(written):
            del config[name]
            builder.unread.add(key)
            builder.unknown(key, f"accelerate's {name} is {scalars.shown(written)}")
    if "launch.nnodes" in builder.unread and config.pop("num_processes", None):  # it counts the ranks of all machines
        builder.unknown("launch.nproc", "accelerate's number of machines is not known yet")


def _read_hidden(hidden: str, config: Mapping[str, Any], builder: OptionBuilder) -> None:
    """Record that options or a file that we cannot see may give the counts."""
    if "num_processes" not in config:
        builder.unknown("launch.nproc", f"accelerate takes options from {hidden}")
    if "num_machines" not in config:
        builder.state("launch.nnodes", 1, hidden, "guessed")


def _read_config(config: dict[str, Any], document: Document | None, scope: Scope) -> JobSpec:
    where = document.path if document else scope.located("accelerate launch")
    spec = read_named(Document(where, "yaml", ({"distributed_type": "MULTI_GPU"} | config,)), (), scope)
    settings = dict(spec.settings)
    if "distributed_type" not in config:  # nothing that we saw says how the ranks share the model
        settings.pop("train.strategy", None)
    if document:
        return replace(spec, settings=settings)
    return replace(spec, settings=settings, spellings={}, sources=(), folders=())


def _with_options_as_sources(spec: JobSpec, options: Mapping[str, Option], builder: OptionBuilder) -> JobSpec:
    """Name the option, and not the file, as the source of each value that an option gave."""
    settings = dict(spec.settings)
    for key, setting in spec.settings.items():
        name = setting.source.name.rpartition(".")[2]
        if name in ("distributed_type", "use_cpu"):
            name = next((kind for kind in (*_KINDS, "cpu") if kind in options), name)
        if name in options:
            settings[key] = setting._replace(source=builder.source(builder.what(options[name])))
    return replace(spec, settings=settings)


def _spell(options: Mapping[str, Option], config: Mapping[str, Any], builder: OptionBuilder, has_file: bool) -> None:
    """A fix is an option, unless it is the file that holds the value."""

    def option_for(name: str) -> Option | None:
        if name not in options and has_file and name in config:
            return None
        return options.get(name, Option("", f"--{name}="))

    for name in ("num_machines", "main_process_ip", "main_process_port"):
        if option := option_for(name):
            builder.spell(TOPOLOGY[name], option.lead)
    if precision := options.get("mixed_precision"):
        lines = {ours: precision.line(theirs) for ours, theirs in _PRECISIONS.items()}
        builder.spellings["train.precision"] = lambda value, job: lines.get(value)
    processes = option_for("num_processes")

    def ranks_line(ranks: int, job: Job) -> str:
        total = ranks * job.launch.nnodes
        line = processes.line(total) if processes else f"num_processes: {total}"
        return f"{line}  # and remove --multi_gpu" if total == 1 and "multi_gpu" in options else line

    builder.spellings["launch.nproc"] = ranks_line


def _one_gpu_is_one_rank(job: Job, machine: Machine) -> Mapping[str, Setting]:
    """Unless it is told to use several GPUs or finds them, accelerate ignores `--num_processes`."""
    if job.launch.nproc == 1 or len(machine.visible_gpus or ()) != 1:
        return {}
    source = Source("command", "accelerate launch without --multi_gpu, on one GPU")
    return {"launch.nproc": Setting(1, "stated", source)}
