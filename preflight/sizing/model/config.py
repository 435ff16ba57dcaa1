"""What a Hugging Face `config.json` says about a model's size."""

from collections.abc import Mapping
from typing import Any

from preflight.records.model import ModelSize, Part
from preflight.records.units import DTYPE_BYTES
from preflight.sizing.model import tables
from preflight.sizing.model.count import describe
from preflight.sizing.model.errors import Unsized, dimension
from preflight.sizing.model.families import all_rules, has_rule, shape_of

_HEADS = {  # by how a class's name ends
    "SequenceClassification": "sequence",
    "ImageClassification": "sequence",
    "TokenClassification": "token",
    "QuestionAnswering": "token",
    "ElectraForPreTraining": "discriminator",
    "ForPreTraining": "pretraining",
    "LM": "language",
    "LMHeadModel": "language",
    "Generation": "language",
    "MTModel": "language",
}
_ENCODERS_ALONE = ("T5EncoderModel", "T5ForTokenClassification")
_TEXT_KEYS = ("text_config", "llm_config", "language_config")
# These stay quantized while adapters train. FP8 and MXFP4 weights are widened first.
_QUANT_BITS = {"bitsandbytes": 4, "gptq": 4, "awq": 4, "hqq": 4, "aqlm": 2, "eetq": 8}


def size_config(config: Mapping[str, Any], source: str) -> ModelSize | None:
    """Count a model. An unknown family is read as if it were Llama, and marked as a guess; None if even that fails."""
    if isinstance(thinker := config.get("thinker_config"), dict):  # Qwen Omni's speech output is never trained
        config = {**config, "architectures": None, "model_type": f"{config.get('model_type')}_thinker"}
        config |= {key: value for key, value in thinker.items() if key not in ("model_type", "architectures")}
    text = text_config(config)
    size = _by_blueprint(config, source) or _by_rule(config, source)
    if size is None and not tables.entry("blueprints", config.get("model_type")):
        size = _by_class(config, source)
    size = size or _of_unknown_family(config, source)
    if size is None:
        return None
    dtype = _stored_dtype(config) or _stored_dtype(text)
    quantization = config.get("quantization_config")
    return size._replace(dtype=dtype, quant_bits=_quant_bits(quantization), packed_bits=_packed_bits(quantization))


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the part of a config that describes its language model."""
    return next((config[key] for key in _TEXT_KEYS if isinstance(config.get(key), dict)), config)


def overridden(config: Mapping[str, Any], changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Lay dimensions over those of a config's language model."""
    key = next((key for key in _TEXT_KEYS if isinstance(config.get(key), dict)), None)
    return {**config, key: {**config[key], **changes}} if key else {**config, **changes}


def _by_blueprint(config: Mapping[str, Any], source: str) -> ModelSize | None:
    family, name = config.get("model_type"), _class_name(config)
    if has_rule(family) and not (name.endswith("ForCausalLM") and _is_encoder_decoder(str(family))):
        return None
    blueprint = tables.entry("blueprints", family)
    if blueprint is None:
        return None
    from preflight.sizing.model.blueprints import size_blueprint
    from preflight.sizing.model.config_values import ConfigValues, UnknownFamily

    is_own_class = name in ("", blueprint.get("class"))
    head = "language" if is_own_class else _head(config)
    try:
        values = ConfigValues(blueprint, config)
    except UnknownFamily:
        return None
    is_text_only = not is_own_class and name.endswith("ForCausalLM")
    size = size_blueprint(values, source, has_head=head == "language", is_text_only=is_text_only)
    if blueprint.get("is_inexact"):
        size = size._replace(guessed=True, approximate=True)
    if head in ("sequence", "token") and size.architecture:
        classifier = (size.architecture.hidden + (1 if head == "token" else 0)) * _labels(config)
        return size._replace(parameters=size.parameters + classifier, architecture=size.architecture._replace(logits=0))
    if size.architecture and (head == "none" or name.endswith("MaskedLM")):
        return size._replace(architecture=size.architecture._replace(masked=True))
    return size


def _by_class(config: Mapping[str, Any], source: str) -> ModelSize | None:
    """A model that brings its own code often keeps the class of the one that it copies. It may differ all the same."""
    name = _class_name(config)
    families = tables.keys_holding("blueprints", f'"class":"{name}"') if name else []
    family = next((one for one in families if name.lower().startswith(one.replace("_", ""))), None)
    size = _by_blueprint({**config, "model_type": family}, source) if family else None
    return size and size._replace(guessed=True, approximate=True)


def _is_encoder_decoder(family: str) -> bool:
    rule = all_rules()[family]
    return rule.get("kind") == "encoder-decoder" or ("like" in rule and _is_encoder_decoder(rule["like"]))


def _by_rule(config: Mapping[str, Any], source: str) -> ModelSize | None:
    if not has_rule(config.get("model_type")) or config["model_type"] == "unknown":
        return None
    shape = shape_of(config["model_type"], config)
    if _class_name(config).endswith(_ENCODERS_ALONE):
        shape = shape._replace(kind="encoder")
    total, architecture = describe(shape, _head(config), _labels(config))
    return ModelSize(total, source, architecture=architecture)


def _of_unknown_family(config: Mapping[str, Any], source: str) -> ModelSize | None:
    """Count a language model and a vision tower apart. What joins them is left out."""
    text = text_config(config)
    language = None
    if text is not config:
        text = {key: config[key] for key in ("tie_word_embeddings",) if key in config} | dict(text)
        language = _by_blueprint(text, source) or _by_rule(text, source)
    try:
        if language is None:
            total, architecture = describe(shape_of("unknown", text), "language", 0)
            language = ModelSize(total, source, guessed=True, architecture=architecture)
        parts = _vision_tower(config.get("vision_config"))
    except Unsized:
        return language and language._replace(guessed=True, approximate=True)
    total = language.parameters + sum(part.parameters for part in parts)
    return language._replace(parameters=total, parts=parts, approximate=True)


def _vision_tower(config: Any) -> tuple[Part, ...]:
    if not isinstance(config, dict):
        return ()
    return (Part("vision", describe(shape_of("vision tower", config), "none", 0)[0]),)


def _class_name(config: Mapping[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _head(config: Mapping[str, Any]) -> str:
    name = _class_name(config)
    if not name:
        return "language"
    return next((head for ending, head in _HEADS.items() if name.endswith(ending)), "none")


def _labels(config: Mapping[str, Any]) -> int:
    names = config.get("id2label")
    return len(names) if isinstance(names, dict) else dimension("num_labels", config.get("num_labels", 2))


def _stored_dtype(config: Mapping[str, Any]) -> str | None:
    name = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    return name if name in DTYPE_BYTES else None


def _quant_bits(settings: Any) -> int | None:
    if not isinstance(settings, dict):
        return None
    usual = _QUANT_BITS.get(str(settings.get("quant_method", "bitsandbytes")).lower())
    stated = 8 if settings.get("load_in_8bit") else settings.get("bits")
    return usual and (int(stated) if stated in (2, 3, 4, 8) else usual)


def _packed_bits(settings: Any) -> int | None:
    """Give the fewest bits that a format may have, if it is one that training does not surely keep."""
    if not isinstance(settings, dict) or _quant_bits(settings):
        return None
    return 8 if "fp8" in str(settings.get("quant_method")).lower() else 4
