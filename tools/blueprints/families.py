"""Which of transformers' models get a blueprint, and the class that each is built as."""

from transformers.models.auto import modeling_auto as auto

CAUSAL: dict[str, str] = dict(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VISION_LANGUAGE: dict[str, str] = dict(auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_WITH_AUDIO = ("qwen2_audio", "voxtral", "granite_speech")
_MULTIMODAL = dict(auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES) | dict(auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)

CLASSES = CAUSAL | VISION_LANGUAGE | {family: _MULTIMODAL[family] for family in _WITH_AUDIO}

# `python -m benchmarks.model_families` finds these counted wrongly by over 1%, so their size is only a guess.
INEXACT = (
    "dory",
    "qwen4",
    "recurrent_gemma",
    "zamba",
    "zamba2",
    "florence2",
    "inkling_mm_model",
    "nemotron_h_omni",
    "pi05",
    "vision-encoder-decoder",
)
