"""`accelerate launch`: its options laid over its config file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preflight.inputs import scalars
from preflight.inputs.documents import Document
from preflight.job.builder import in_doubt
from preflight.job.commands.launchers.builder import DEFAULT_PORT, Launch, OptionBuilder, launcher_builder, program_of
from preflight.job.commands.launchers.options import Grammar, Option, scan, whole_number
from preflight.job.configs import load_named, read_named
from preflight.job.merge import merge
from preflight.job.scope import Scope, is_unresolved
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Setting

_KINDS = {"multi_gpu": "MULTI_GPU", "use_fsdp": "FSDP", "use_deepspeed": "DEEPSPEED", "use_megatron_lm": "MEGATRON_LM"}
_SWITCHES = """cpu tpu quiet debug help module no_python same_network enable_cpu_affinity use_parallelism_config
    dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation tpu_cluster no_tpu_cluster tpu_use_sudo
    downcast_bf16 fp8_use_autocast_during_eval ipex use_xpu use_mps_device"""
GRAMMAR = Grammar((*_KINDS, *_SWITCHES.split()), {"m": "module", "q": "quiet", "h": "help"})

_TOPOLOGY = ("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port", "gpu_ids")
_SECTIONS = {  # where the config file keeps an option, by the start of its name
    "fsdp_config": ("fsdp_",),
    "deepspeed_config": ("zero", "offload_", "deepspeed_config_file", "gradient_accumulation_steps"),
    "dynamo_config": ("dynamo_",),
    "megatron_lm_config": ("megatron_lm_",),
    "parallelism_config": ("parallelism_config_",),
}


def read(words: Sequence[str], scope: Scope) -> Launch:
    scanned = scan(words, GRAMMAR)
    options = scanned.options
    builder = launcher_builder("accelerate", scope)
    path = _config_path(options, scope)
    document, notes = load_named(path, scope) if path else (None, ())
    builder.notes += notes
    in_file = document.data if document and isinstance(document.data, dict) else {}
    written = {
        name: Option(scalars.text(value), f"{name}: ")
        for name, value in in_file.items()
        if name in _TOPOLOGY and isinstance(value, str | int) and value != ""
    }
    if "num_processes" not in written | options and (scanned.unresolved or (path and not document)):
        builder.unknown("launch.nproc", f"accelerate takes options from {scanned.unresolved or path}")
    config = _with_options(in_file, options)
    _read_topology(written | options, config, builder, document.path if document else "")
    training = _read_training(document, config, options, scope)
    if "distributed_type" not in config:  # nothing that we saw says how the ranks share the model
        training = replace(training, settings=_without(training.settings, "train.strategy"))
    is_hidden = bool(scanned.unresolved or (path and not document))
    if not path and not is_hidden and not options.keys() & {*_KINDS}:
        builder.rules.append(_one_gpu_is_one_rank)
    program = program_of(scanned.rest, "module" in options)
    return Launch(
        merge(in_doubt(training) if is_hidden else training, builder.spec()),
        program,
        "no_python" not in options,
    )


def _one_gpu_is_one_rank(job: Job, machine: Machine) -> Mapping[str, Setting]:
    """Unless it is told to use several GPUs or finds them, accelerate ignores `--num_processes`."""
    if job.launch.nproc == 1 or len(machine.visible_gpus or ()) != 1:
        return {}
    return {
        "launch.nproc": Setting(1, "stated", Source("command", "accelerate launch without --multi_gpu, on one GPU"))
    }


def _without(settings: Mapping[str, Setting], *keys: str) -> dict[str, Setting]:
    return {key: setting for key, setting in settings.items() if key not in keys}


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
        elif name == "mixed_precision":
            config[name] = option.value
        elif section:
            old = config.get(section)
            config[section] = (old if isinstance(old, dict) else {}) | {name: option.value}
    return config


def _read_training(
    document: Document | None, config: dict[str, Any], options: Mapping[str, Option], scope: Scope
) -> JobSpec:
    """Precision and sharding, as the reader of accelerate's files sees them."""
    if not config:
        return JobSpec()
    where = document.path if document else scope.located("accelerate launch")
    data = {"distributed_type": "MULTI_GPU"} | {key: value for key, value in config.items() if key not in _TOPOLOGY}
    spec = read_named(Document(where, "yaml", (data,)), (), scope)
    settings = _without(spec.settings, "launch.nproc", "launch.nnodes")
    spellings = dict(spec.spellings) if document else {}
    if precision := options.get("mixed_precision"):
        words = {"fp32": "no", "bf16-mixed": "bf16", "fp16-mixed": "fp16"}
        spellings["train.precision"] = lambda value, job: precision.line(words[value]) if value in words else None
    return replace(spec, settings=settings, spellings=spellings, sources=spec.sources if document else ())


def _read_topology(options: Mapping[str, Option], config: Mapping[str, Any], builder: OptionBuilder, path: str) -> None:
    kind = config.get("distributed_type")
    on_cpu = "cpu" in options or config.get("use_cpu") is True or kind == "MULTI_CPU"
    if on_cpu:
        builder.state("launch.device", "cpu", "accelerate --cpu" if "cpu" in options else f"{path}: use_cpu")
    if (gpus := options.get("gpu_ids")) and gpus.value != "all" and not is_unresolved(gpus.value):
        builder.state("launch.env", {"CUDA_VISIBLE_DEVICES": gpus.value.strip("[]")}, builder.what(gpus))
    if "cpu" in options or kind is False or str(kind).upper() == "NO":  # YAML reads a bare NO as false
        builder.state("launch.nproc", 1, "accelerate --cpu" if "cpu" in options else f"{path}: distributed_type")
        return
    builder.read("launch.nnodes", options.get("num_machines"))
    _read_ranks(options.get("num_processes"), options.get("num_machines"), builder)
    builder.read("launch.node_rank", options.get("machine_rank"))
    builder.read("launch.master_addr", options.get("main_process_ip"))
    builder.spell("launch.master_port", "--main_process_port=")
    builder.read("launch.master_port", options.get("main_process_port"))
    if "main_process_port" not in options:
        builder.assume("launch.master_port", DEFAULT_PORT)
    for key, setting in builder.settings.items():
        if setting.source.name.endswith(":"):  # a key of the file, not an option
            builder.settings[key] = setting._replace(
                source=Source("config", setting.source.name.split()[-1][:-1], path)
            )


def _read_ranks(processes: Option | None, machines: Option | None, builder: OptionBuilder) -> None:
    """`num_processes` counts the ranks of all machines."""
    nodes, total = whole_number(machines) if machines else 1, whole_number(processes)
    if processes is None:
        builder.assume("launch.nproc", "auto")
    elif nodes:
        builder.read("launch.nproc", processes, lambda text: max(1, total // nodes) if total else text)
    else:
        builder.unknown("launch.nproc", "accelerate's number of machines is not known yet")
    option = processes or Option("", "--num_processes=")
    builder.spellings["launch.nproc"] = lambda value, job: option.line(value * job.launch.nnodes)
