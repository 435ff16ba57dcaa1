"""What TRL and Unsloth do to a model as they load it, which no argument says."""

from preflight.job.dialects.toolkit import words
from preflight.job.dialects.toolkit.interpolation import UNKNOWN
from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Setting
from preflight.records.source import Source
from preflight.records.versions import release

# The first releases of TRL that do so, by their sources.
SPREADS_SINCE = (0, 26)  # a trainer that is given a model's name loads it with device_map="auto"
COMMANDS_SPREAD_SINCE = (1, 5)  # all its commands give the trainer a name, as only `grpo` did before
COMMANDS_SPREAD_QUANTIZED_SINCE = (1, 8)  # before, they put a quantized model on one GPU
STAYS_16_BIT_SINCE = (0, 26)  # it no longer calls PEFT's `prepare_model_for_kbit_training`
DPO_STAYS_16_BIT_SINCE = (0, 29)

_MAY_UPCAST = ("orpo", "kto", "ppo", "distill")  # their trainers were rewritten later, or never


def read_trl(reader: ConfigReader, is_command: bool) -> None:
    """Add the ways of the installed TRL. `is_command`: one of its own scripts runs."""
    # These two are no arguments: they are what the script was seen to do.
    loads_by_name = is_command or reader.switch("trainer_loads_model")
    script_upcasts = reader.switch("script_upcasts")

    def spreads(job: Job, machine: Machine) -> dict[str, Setting]:
        if not loads_by_name or job.world_size > 1 or job.model.device_map or job.train.strategy != "ddp":
            return {}
        version = machine.package_version("trl")
        if not version:
            return {"model.device_map": Setting(None, "guessed", Source("default", "TRL's release is unknown"))}
        if release(version) < _first_to_spread(job, is_command):
            return {}
        return {"model.device_map": _default_of(version, "auto")}

    def stays_16_bit(job: Job, machine: Machine) -> dict[str, Setting]:
        version = machine.package_version("trl")
        first = DPO_STAYS_16_BIT_SINCE if job.train.objective == "dpo" else STAYS_16_BIT_SINCE
        if job.model.method != "qlora" or job.train.objective in _MAY_UPCAST or release(version) < first:
            return {}
        found = {} if script_upcasts else {"model.kbit_upcast": _default_of(version, False)}
        if job.train.precision.startswith("bf16"):
            found["model.lora_dtype"] = _default_of(version, "bfloat16")
        return found

    if reader.tree.get("bf16") is UNKNOWN:  # as with `bf16=torch.cuda.is_bf16_supported()`
        reader.revise("train.precision", _for_the_card)
    reader.rules += [spreads, stays_16_bit]


def _for_the_card(job: Job, machine: Machine) -> str:
    return job.train.precision.replace("bf16", words.best_half(machine))


def _first_to_spread(job: Job, is_command: bool) -> tuple[int, ...]:
    if is_command and job.model.method == "qlora":
        return COMMANDS_SPREAD_QUANTIZED_SINCE
    if is_command and job.train.objective != "grpo":
        return COMMANDS_SPREAD_SINCE
    return SPREADS_SINCE


def _default_of(version: str | None, value: object) -> Setting:
    return Setting(value, "default", Source("default", f"the default of TRL {version}"))


def read_unsloth(reader: ConfigReader) -> None:
    """Add what Unsloth changes under any trainer. The estimate knows its kernels by the package's name."""
    reader.assume("model.kbit_upcast", False, "Unsloth's way")
    reader.assume("model.dtype", "bfloat16", "Unsloth's default", "default")
    if reader.value("train.objective") not in ("dpo", "orpo", "kto", "distill"):
        reader.assume("train.loss", "fused", "Unsloth's way")
    reader.rules.append(_in_16_bits)
    if quantized := reader.settings.get("model.quant_bits"):
        reader.settings["model.double_quant"] = Setting(True, "framework", quantized.source)


def _in_16_bits(job: Job, machine: Machine) -> dict[str, Setting]:
    """Where the script chooses no precision, Unsloth takes the card's best 16-bit type."""
    source = Source("default", "Unsloth's default")
    values = {"train.precision": words.mixed(words.best_half(machine)), "train.autocast": True}
    return {key: Setting(value, "default", source) for key, value in values.items()}
