"""The trainer of transformers, TRL or Lightning that a script builds.

Its keywords are the same settings as that framework's config holds, so they are handed to its dialect as defaults.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from preflight.job.script.builder import dtype_of, is_on
from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import CERTAIN, LIKELY, External, Value, plain
from preflight.job.script.models import adapters_of, path_of, pretrained_models, quantization_of

_LIGHTNING = r"(pytorch_lightning|lightning)\.(\w+\.)*(Trainer|LightningCLI)"
_HUGGING_FACE = r"(trl|transformers)\.(\w+\.)*\w*Trainer"
_ARGUMENTS = r"transformers\.(\w+\.)*\w*TrainingArguments|trl\.(\w+\.)*(?!Model|Lora)\w+Config"
_CHANGES_THE_STEP = (
    r"requires_grad|freeze|unsloth|liger|\.(half|bfloat16)\(|\.to\((dtype=)?torch\.|optimizers *=|model_init_kwargs"
    r"|compute_loss|create_optimizer|training_step"
)
_CHECKPOINTING = ("gradient_checkpointing_enable", "prepare_model_for_kbit_training")
_STORAGE = "bnb_4bit_quant_storage"
_OF_LOADS = ("torch_dtype", "dtype", "attn_implementation", "device_map")
_OF_ADAPTERS = {
    "r": "lora_r",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
}


class Keyword(NamedTuple):
    """A value that the script passes to its trainer or its model."""

    call: LibraryCall
    name: str  # in that call
    value: Value

    @property
    def default(self) -> Any:
        """The value as a config would hold it. One that we cannot know looks like a variable."""
        if isinstance(self.value.held, External) and (dtype := dtype_of(self.value)):
            return dtype
        known = plain(self.value)
        return f"${self.name}" if known.is_unknown else known.held


class ScriptTrainer(NamedTuple):
    """A trainer, and what the script passes to it."""

    name: str = ""  # `trl.DPOTrainer`, or the class of its arguments where we see only those; else empty
    keywords: Mapping[str, Keyword] = {}  # by their names in the framework's config
    settings_call: LibraryCall | None = None  # `TrainingArguments(...)`, where the script itself writes the settings
    has_unseen_settings: bool = False  # the script may change what the framework does by default
    argument_classes: tuple[str, ...] = ()


def find_trainer(trace: ScriptTrace, text: str) -> ScriptTrainer:
    """Return the trainer that the script builds, or parses arguments for."""
    calls = sorted((call for call in trace.calls if call.certainty >= LIKELY), key=lambda call: -call.certainty)
    if lightning := next((call for call in calls if re.fullmatch(_LIGHTNING, call.name)), None):
        if lightning.last_name != "Trainer":
            return ScriptTrainer("lightning.Trainer")
        keywords = {f"trainer.{name}": Keyword(lightning, name, value) for name, value in lightning.keywords.items()}
        return ScriptTrainer("lightning.Trainer", keywords, lightning, lightning.has_more)
    trainer = next((call for call in calls if re.fullmatch(_HUGGING_FACE, call.name)), None)
    is_parsed = any(re.fullmatch(_ARGUMENTS, name) for name in trace.command_line.dataclasses)
    settings = None if is_parsed else next((call for call in calls if re.fullmatch(_ARGUMENTS, call.name)), None)
    if not is_parsed and not settings:
        return ScriptTrainer()
    keywords = _model_keywords(trace, trainer, is_parsed)
    if settings:
        keywords |= {name: Keyword(settings, name, value) for name, value in settings.keywords.items()}
    name = f"{trainer.library}.{trainer.last_name}" if trainer else "transformers.TrainingArguments"
    classes = (settings.name,) if settings else tuple(dict.fromkeys(trace.command_line.dataclasses))
    has_unseen_settings = bool(settings) and _has_unseen_settings(trace, text, trainer)
    return ScriptTrainer(name, keywords, settings, has_unseen_settings, classes)


def _has_unseen_settings(trace: ScriptTrace, text: str, trainer: LibraryCall | None) -> bool:
    """Say whether the script does more than load a model and hand it to the trainer with keywords that we read."""
    loads = pretrained_models(trace)
    if trainer is None or trainer.has_more or re.search(_CHANGES_THE_STEP, text):
        return True
    if not trace.named("LoraConfig", least=CERTAIN) and re.search("(?i)peft|lora", text):
        return True
    if any(call.has_more for call in trace.calls if re.fullmatch(_ARGUMENTS, call.name)):
        return True
    if not loads:
        return not isinstance(trainer.constant("model", 0), str)
    is_unread = "quantization_config" in loads[0].keywords and not quantization_of(loads[0])
    return is_unread or loads[0].has_more or len(loads) > 1


def _model_keywords(trace: ScriptTrace, trainer: LibraryCall | None, is_parsed: bool) -> dict[str, Keyword]:
    """Return how the model is loaded, under the names of TRL's flags."""
    keywords = {}
    if trainer and isinstance(trainer.constant("model", 0), str):
        keywords["model_name_or_path"] = Keyword(trainer, "model", trainer.argument("model", 0) or Value())
        if "model_init_kwargs" not in {name for call in trace.calls for name in call.keywords}:
            keywords["trainer_loads_model"] = Keyword(trainer, "model", Value(True))
    for call in trace.named("prepare_model_for_kbit_training")[:1]:
        keywords["script_upcasts"] = Keyword(call, call.last_name, Value(True))
    if trainer and "max_seq_length" in trainer.keywords:
        keywords["max_seq_length"] = Keyword(trainer, "max_seq_length", trainer.keywords["max_seq_length"])
    for load in pretrained_models(trace)[:1]:
        keywords["model_name_or_path"] = Keyword(load, "from_pretrained", path_of(load))
        keywords |= {name: Keyword(load, name, load.keywords[name]) for name in _OF_LOADS if name in load.keywords}
        if quantized := quantization_of(load):
            name = f"load_in_{quantized[1]}bit"
            keywords[name] = Keyword(quantized[0], name, quantized[0].keywords[name])
            storage = quantized[0].argument(_STORAGE) or Value("uint8")
            keywords[_STORAGE] = Keyword(quantized[0], _STORAGE, storage)
    for call in trace.named(*_CHECKPOINTING, least=LIKELY)[:1]:
        is_on = call.argument("use_gradient_checkpointing", 1) or Value(True)
        keywords["gradient_checkpointing"] = Keyword(call, "gradient_checkpointing", is_on)
    for lora in adapters_of(trace)[:1]:
        keywords["use_peft"] = Keyword(lora, "LoraConfig", Value(True))
        given = {"r": Value(8), "lora_dropout": Value(0.0), **lora.keywords}  # PEFT's defaults are not TRL's
        keywords |= {ours: Keyword(lora, name, given[name]) for name, ours in _OF_ADAPTERS.items() if name in given}
    keywords |= _unsloth_keywords(trace)
    if is_parsed:  # what we cannot follow comes from flags, which the dialect reads itself
        return {name: keyword for name, keyword in keywords.items() if keyword.default != f"${keyword.name}"}
    return keywords


def _unsloth_keywords(trace: ScriptTrace) -> dict[str, Keyword]:
    """Return the keywords of Unsloth's two calls, whose defaults are neither transformers' nor PEFT's."""
    keywords = {}
    for load in pretrained_models(trace)[:1]:
        if load.library != "unsloth":
            return {}
        is_wider = any(is_on(load, name) for name in ("load_in_8bit", "load_in_16bit", "full_finetuning"))
        for name, default in (("load_in_4bit", not is_wider), ("max_seq_length", 2048)):
            keywords[name] = Keyword(load, name, load.argument(name) or Value(default))
    for lora in adapters_of(trace)[:1]:
        if lora.library != "unsloth":
            break
        keywords["lora_r"] = Keyword(lora, "r", lora.argument("r", 1) or Value(16))
        targets = lora.argument("target_modules", 2) or Value("all-linear")
        keywords["lora_target_modules"] = Keyword(lora, "target_modules", targets)
        name = "use_gradient_checkpointing"
        mode = lora.argument(name) or Value("unsloth")
        offloads = mode.held == "unsloth"
        keywords["gradient_checkpointing"] = Keyword(lora, name, mode._replace(held=True) if offloads else mode)
        keywords["activation_offloading"] = Keyword(lora, name, Value(offloads))
    return keywords
