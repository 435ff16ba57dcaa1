"""Settling the keys that depend on the machine, the files or each other, and which of them are certain. Pure."""

from collections.abc import Mapping
from dataclasses import fields
from math import ceil, prod
from typing import Any

from preflight.job.merge import merge_settings
from preflight.needs import framework_keys, hub_ids, needs_of, packages_used
from preflight.records.job import Description, Job
from preflight.records.keys import KEYS, SECTIONS
from preflight.records.machine import Machine
from preflight.records.settings import Setting
from preflight.records.sizes import Sizes
from preflight.records.source import Source
from preflight.records.spec import JobSpec
from preflight.records.versions import release

_ASSUMED = Source("default", "assumed")
_DEFAULTS = {name: Setting(key.default, "default", _ASSUMED) for name, key in KEYS.items() if key.default is not None}
_DESCRIPTION = [member.name for member in fields(Description)]
_SAME_SAMPLE = ("train.tensor_parallel", "train.pipeline_parallel", "train.context_parallel")


def resolve(spec: JobSpec, machine: Machine, sizes: Sizes) -> Job:
    """Give every key its value, and settle which values a failure may rest on."""
    settings = _DEFAULTS | dict(spec.settings)
    if not spec.sources:
        settings["launch.device"] = Setting("auto", "default", Source("default", "there is no job"))
    uses_cuda = _uses_cuda(settings["launch.device"].value, machine)
    settings["launch.nproc"] = _ranks(settings["launch.nproc"], machine, uses_cuda)
    defaults_hold = spec.is_in_our_format or not spec.sources

    def complete() -> Job:
        whole = _derived(settings, machine, sizes, uses_cuda) | settings | _from_global_batch(settings, defaults_hold)
        return _job(whole, spec, machine, uses_cuda, _guesses(whole, defaults_hold))

    job = complete()
    for rule in spec.rules:
        if found := {key: new for key, new in rule(job, machine).items() if not _is_flag(settings.get(key))}:
            settings = merge_settings(settings, found)
            job = complete()
    if steps := _steps_from_epochs(job, sizes):
        settings["train.steps"] = steps
        return complete()
    return job


def _steps_from_epochs(job: Job, sizes: Sizes) -> Setting | None:
    """Work out the run's length from its epochs. It is a guess: a script may filter, split or pack its samples."""
    train, samples = job.train, job.dataset.samples
    is_packed = train.padded and job.origin("train.padded") == "stated"
    if not samples and sizes.dataset and sizes.dataset.has_countable_samples and not is_packed:
        samples = sizes.dataset.samples
    if train.steps or not (samples and train.epochs and train.batch_size):
        return None
    batch = train.batch_size * train.grad_accum * job.parallelism.data
    source = Source("default", f"{train.epochs} × {samples:,} samples in batches of {batch:,}")
    return Setting(train.epochs * ceil(samples / batch), "guessed", source)


def _job(
    settings: Mapping[str, Setting], spec: JobSpec, machine: Machine, uses_cuda: bool, guesses: frozenset[str]
) -> Job:
    """Sort the settings into their sections, and work out what follows from them."""
    values: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for key, setting in settings.items():
        section, dot, name = key.partition(".")
        if dot:
            values[section][name] = setting.value

    def value(key: str) -> Any:
        return settings[key].value if key in settings else None

    needs = needs_of(spec, value)
    return Job(
        **{section: holder(**values[section]) for section, holder in SECTIONS.items()},
        **{name: getattr(spec, name) for name in _DESCRIPTION},
        settings=settings,
        given=spec.settings,
        uses_cuda=uses_cuda,
        guesses=guesses,
        is_in_our_format=spec.is_in_our_format,
        needs=needs,
        packages=packages_used(needs, value("train.framework")),
        framework_keys=framework_keys(spec, value("train.framework")),
        hub_ids=hub_ids(value),
        installed_arguments=(machine.imports and machine.imports.arguments) or {},
    )


def _is_guess(name: str, settings: Mapping[str, Setting], defaults_hold: bool) -> bool:
    """The one rule of certainty.

    What the user wrote, what their framework is known to do and what was measured are certain. Our own defaults
    are certain only for a job that is written in our keys: a script or another program's config has its own.
    """
    origin = settings[name].origin if name in settings else "default"
    if origin != "default":
        return origin == "guessed"
    key = KEYS[name]
    if key.follows:
        return _is_guess(key.follows, settings, defaults_hold)
    return not defaults_hold and not key.opt_in


def _guesses(settings: Mapping[str, Setting], defaults_hold: bool) -> frozenset[str]:
    return frozenset(name for name in KEYS if _is_guess(name, settings, defaults_hold))


def _is_flag(setting: Setting | None) -> bool:
    """Our own flags and trial fixes have the last word."""
    return setting is not None and setting.source.kind == "option"


def _uses_cuda(device: str, machine: Machine) -> bool:
    if device != "auto":
        return device == "cuda"
    if machine.visible_gpus is None:
        return machine.torch.flavour != "cpu"
    if machine.torch.flavour == "cpu" and not machine.is_imagined:
        return False
    return bool(machine.visible_gpus) or machine.accelerator == "amd"


def _ranks(setting: Setting, machine: Machine, uses_cuda: bool) -> Setting:
    if setting.value != "auto":
        return setting
    if uses_cuda and machine.visible_gpus:
        return Setting(len(machine.visible_gpus), setting.origin, setting.source.with_remark("one per visible GPU"))
    return Setting(1, "default", setting.source.with_remark("one per GPU, and no GPU is known"))


def _from_global_batch(settings: Mapping[str, Setting], defaults_hold: bool) -> dict[str, Setting]:
    """A global batch is batch size × accumulation × data-parallel ranks: work out whichever is missing."""
    whole, batch = settings.get("train.global_batch_size"), settings.get("train.batch_size")
    if not whole:
        return {}
    if not batch or batch.origin == "default":
        missing, given = "train.batch_size", "train.grad_accum"
    elif settings["train.grad_accum"].origin in ("stated", "guessed"):
        return {}
    else:
        missing, given = "train.grad_accum", "train.batch_size"
    ranks = settings["launch.nproc"].value * settings["launch.nnodes"].value
    share = max(1, ranks // prod(settings[name].value for name in _SAME_SAMPLE)) * settings[given].value
    inputs = (given, "launch.nproc", "launch.nnodes")
    is_guess = any(_is_guess(name, settings, defaults_hold) for name in inputs)
    source = whole.source.with_remark(f"divided by {share}")
    return {missing: Setting(max(1, whole.value // share), "guessed" if is_guess else whole.origin, source)}


def _derived(settings: Mapping[str, Setting], machine: Machine, sizes: Sizes, uses_cuda: bool) -> dict[str, Setting]:
    """Work out the defaults that depend on something else."""

    def default(value: Any, reason: str) -> Setting:
        return Setting(value, "default", Source("default", reason))

    weights = sizes.checkpoint
    if weights is None and sizes.model:
        weights = sizes.model.weights
    loads_pickle = weights.format == "torch" if weights else "model.checkpoint" in settings
    return {
        "launch.backend": default("nccl" if uses_cuda else "gloo", "follows the device"),
        "optimizer.impl": default("foreach" if uses_cuda else "loop", "torch's default for the device"),
        "train.autocast": default(settings["train.precision"].value.endswith("-mixed"), "follows the precision"),
        "loader.start_method": default(default_start_method(machine), "Python's default"),
        "model.load": default("copy" if loads_pickle else "mmap", "follows the file type"),
    }


def default_start_method(machine: Machine) -> str:
    """Return how the job's Python starts a process unless it is told otherwise."""
    if machine.platform in ("darwin", "win32"):
        return "spawn"
    return "forkserver" if release(machine.python.version) >= (3, 14) else "fork"
