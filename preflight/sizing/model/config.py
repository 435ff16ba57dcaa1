"""What a Hugging Face `config.json` says about a model's size."""

from collections.abc import Mapping
from typing import Any

from preflight.records.model import ModelSize
from preflight.records.units import DTYPE_BYTES
from preflight.sizing.model.count import describe
from preflight.sizing.model.shape import Unsized, dimension, is_family, shape_of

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
_TEXT_FAMILIES = {"llava": "llama", "llava_next": "llama", "paligemma": "gemma", "mistral3": "mistral"}
# These stay quantized while adapters train. FP8 and MXFP4 weights are widened first.
_QUANT_BITS = {"bitsandbytes": 4, "gptq": 4, "awq": 4, "hqq": 4, "aqlm": 2, "eetq": 8}


def size_config(config: Mapping[str, Any], source: str) -> ModelSize | None:
    """An unknown family is read as if it were Llama, and marked as a guess. None if even that fails."""
    text: Mapping[str, Any] = next((config[key] for key in _TEXT_KEYS if isinstance(config.get(key), dict)), config)
    if text is not config and "tie_word_embeddings" in config:
        text = {"tie_word_embeddings": config["tie_word_embeddings"], **text}
    family = _family(config, text)
    try:
        shape = shape_of(family or "unknown", text)
    except Unsized:
        if family:
            raise
        return None
    if _class_name(config).endswith(_ENCODERS_ALONE):
        shape = shape._replace(kind="encoder")
    total, architecture = describe(shape, _head(config) if family else "language", _labels(config))
    tower = config.get("vision_config")
    if isinstance(tower, dict):
        total += describe(shape_of("vision tower", tower), "none", 0)[0]
    return ModelSize(
        parameters=total,
        source=source,
        guessed=not family,
        dtype=stored_dtype(config) or stored_dtype(text),
        architecture=architecture,
        quant_bits=_quant_bits(config.get("quantization_config")),
        approximate=not family or text is not config or isinstance(tower, dict),
    )


def _family(config: Mapping[str, Any], text: Mapping[str, Any]) -> str | None:
    outer = str(config.get("model_type"))
    names = [text.get("model_type"), f"{text.get('model_type')}_text"]
    if "model_type" not in text:
        names += [f"{outer}_text", _TEXT_FAMILIES.get(outer)]
    return next((name for name in names if is_family(name) and name != "unknown"), None)


def _class_name(config: Mapping[str, Any]) -> str:
    classes = config.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else ""


def _head(config: Mapping[str, Any]) -> str:
    name = _class_name(config)
    return next((head for ending, head in _HEADS.items() if name.endswith(ending)), "none") if name else "language"


def _labels(config: Mapping[str, Any]) -> int:
    names = config.get("id2label")
    return len(names) if isinstance(names, dict) else dimension("num_labels", config.get("num_labels", 2))


def stored_dtype(config: Mapping[str, Any]) -> str | None:
    name = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    return name if name in DTYPE_BYTES else None


def _quant_bits(settings: Any) -> int | None:
    if not isinstance(settings, dict):
        return None
    usual = _QUANT_BITS.get(str(settings.get("quant_method", "bitsandbytes")).lower())
    stated = 8 if settings.get("load_in_8bit") else settings.get("bits")
    return usual and (int(stated) if stated in (2, 3, 4, 8) else usual)
