"""Settling the keys that depend on the machine, the files or each other. Pure."""

from preflight.job.merge import merge_settings
from preflight.records.job import Job
from preflight.records.keys import KEYS
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Setting
from preflight.records.versions import release

_DEFAULTS = {
    key: Setting(entry.default, "default", Source("default", "assumed"))
    for key, entry in KEYS.items()
    if entry.default is not None
}


def resolve(spec: JobSpec, machine: Machine, sizes: Sizes) -> Job:
    settings = _DEFAULTS | dict(spec.settings)
    if not spec.sources:
        settings["launch.device"] = Setting("auto", "default", Source("default", "there is no job"))
    uses_cuda = _uses_cuda(settings["launch.device"].value, machine)
    settings["launch.nproc"] = _ranks(settings["launch.nproc"], machine, uses_cuda)

    def complete() -> Job:
        return Job.of(_derived(settings, machine, sizes, uses_cuda) | _with_batch(settings), spec, uses_cuda)

    for rule in spec.rules:
        found = rule(complete(), machine)
        settings = merge_settings(settings, {key: new for key, new in found.items() if not _is_flag(settings.get(key))})
    return complete()


def _is_flag(setting: Setting | None) -> bool:
    """Our own flags and trial fixes have the last word."""
    return setting is not None and setting.source.kind == "option"


def _uses_cuda(device: str, machine: Machine) -> bool:
    if device != "auto":
        return device == "cuda"
    if machine.torch.flavour == "cpu":
        return False
    return machine.visible_gpus != () or machine.accelerator == "amd"


def _ranks(setting: Setting, machine: Machine, uses_cuda: bool) -> Setting:
    if setting.value != "auto":
        return setting
    if uses_cuda and machine.visible_gpus:
        return Setting(len(machine.visible_gpus), setting.origin, setting.source.with_remark("one per visible GPU"))
    return Setting(1, "default", setting.source.with_remark("one per GPU, and no GPU is known"))


def _with_batch(settings: dict[str, Setting]) -> dict[str, Setting]:
    """A global batch is the batch size × accumulation × ranks; whichever is missing follows from the others."""
    whole, batch, accum = (settings.get(f"train.{name}") for name in ("global_batch_size", "batch_size", "grad_accum"))
    if not whole or not accum:
        return settings
    world = settings["launch.nproc"].value * settings["launch.nnodes"].value
    if batch and batch.origin != "default":
        if accum.origin in ("stated", "guessed"):
            return settings
        key, share = "train.grad_accum", world * batch.value
    else:
        key, share = "train.batch_size", world * accum.value
    return settings | {
        key: Setting(max(1, whole.value // share), whole.origin, whole.source.with_remark(f"divided by {share}"))
    }


def _derived(settings: dict[str, Setting], machine: Machine, sizes: Sizes, uses_cuda: bool) -> dict[str, Setting]:
    weights = sizes.checkpoint or (sizes.model.weights if sizes.model else None)
    loads_pickle = weights.format == "torch" if weights else "model.checkpoint" in settings
    values = {
        "launch.backend": ("nccl" if uses_cuda else "gloo", "follows the device"),
        "optimizer.impl": ("foreach" if uses_cuda else "loop", "torch's default for the device"),
        "train.autocast": (settings["train.precision"].value.endswith("-mixed"), "follows the precision"),
        "loader.start_method": (default_start_method(machine), "Python's default"),
        "model.load": ("copy" if loads_pickle else "mmap", "follows the file type"),
    }
    return {key: Setting(value, "default", Source("default", source)) for key, (value, source) in values.items()}


def default_start_method(machine: Machine) -> str:
    if machine.platform in ("darwin", "win32"):
        return "spawn"
    return "forkserver" if release(machine.python.version) >= (3, 14) else "fork"
