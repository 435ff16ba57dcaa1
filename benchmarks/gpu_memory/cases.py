"""The runs of the sweep. Models have their real widths and few layers, which are all alike."""

import random
from typing import NamedTuple


class Case(NamedTuple):
    name: str
    config: dict
    job: dict
    is_held_out: bool = False  # no constant or term was set with it in view


def _model(family, model_class, hidden, heads, mlp, vocabulary, layers=4, **more):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_hidden_layers": layers}
    sizes |= {"intermediate_size": mlp} if mlp else {}
    sizes |= {"vocab_size": vocabulary, "pad_token_id": 0} if vocabulary else {}
    return {"model_type": family, "architectures": [model_class], **sizes, **more}


def _two_sided(family, model_class, vocabulary, **more):
    config = {"model_type": family, "architectures": [model_class], "d_model": 768, "vocab_size": vocabulary}
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": 3, f"{side}_attention_heads": 12, f"{side}_ffn_dim": 3072}
    return config | {"decoder_start_token_id": 0, "pad_token_id": 0} | more


_T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "vocab_size": 32128, "num_layers": 3}
_T5 |= {"d_model": 768, "d_ff": 3072, "num_heads": 12, "decoder_start_token_id": 0}
_GROUPED = {"num_key_value_heads": 8}
_TIED = {"tie_word_embeddings": True}
_EXPERTS = {"num_experts_per_tok": 2, "layers": 2} | _GROUPED

MODELS = {
    "llama": _model("llama", "LlamaForCausalLM", 4096, 32, 14336, 32000, **_GROUPED),
    "llama-3.2": _model("llama", "LlamaForCausalLM", 2048, 32, 8192, 128256, **_GROUPED, **_TIED),
    "deep llama": _model("llama", "LlamaForCausalLM", 2048, 16, 5504, 4000, layers=24),
    "llama scorer": _model("llama", "LlamaForSequenceClassification", 2048, 32, 8192, 32000, num_labels=1),
    "qwen3": _model("qwen3", "Qwen3ForCausalLM", 2560, 32, 9728, 32000, head_dim=128, **_GROUPED),
    "gemma2": _model("gemma2", "Gemma2ForCausalLM", 2304, 8, 9216, 64000, num_key_value_heads=4),
    "gpt2": _model("gpt2", "GPT2LMHeadModel", 1024, 16, None, 50257, layers=6),
    "gpt_bigcode": _model("gpt_bigcode", "GPTBigCodeForCausalLM", 2048, 16, None, 49280),
    "bert": _model("bert", "BertForMaskedLM", 1024, 16, 4096, 30522, max_position_embeddings=1024),
    "t5": _T5,
    "whisper": _two_sided("whisper", "WhisperForConditionalGeneration", 51865, max_target_positions=1024),
    "vit": _model("vit", "ViTForImageClassification", 768, 12, 3072, None, layers=6, image_size=384, patch_size=16),
    "mixtral": _model("mixtral", "MixtralForCausalLM", 2048, 16, 7168, 32000, num_local_experts=8, **_EXPERTS),
}
OTHER_MODELS = {
    "qwen2": _model("qwen2", "Qwen2ForCausalLM", 1536, 12, 8960, 151936, num_key_value_heads=2, **_TIED),
    "mistral": _model("mistral", "MistralForCausalLM", 5120, 40, 14336, 32768, sliding_window=None, **_GROUPED),
    "phi3": _model("phi3", "Phi3ForCausalLM", 3072, 32, 8192, 32064),
    "gemma": _model("gemma", "GemmaForCausalLM", 2048, 8, 16384, 256000, num_key_value_heads=1),
    "olmo2": _model("olmo2", "Olmo2ForCausalLM", 2048, 16, 8192, 100352),
    "granite": _model("granite", "GraniteForCausalLM", 2048, 32, 8192, 49159, layers=6, **_GROUPED),
    "gpt_neox": _model("gpt_neox", "GPTNeoXForCausalLM", 2560, 32, 10240, 50304),
    "opt": _model("opt", "OPTForCausalLM", 2048, 32, None, 50272, ffn_dim=8192),
    "starcoder2": _model("starcoder2", "Starcoder2ForCausalLM", 3072, 24, 12288, 49152, num_key_value_heads=2),
    "roberta": _model(
        "roberta", "RobertaForSequenceClassification", 1024, 16, 4096, 50265, max_position_embeddings=2050
    ),
}

STEP = {"train.batch_size": 4, "train.seq_len": 1024, "train.precision": "bf16-true", "optimizer.impl": "fused"}
_LORA = {"model.method": "lora", "model.lora_rank": 16, "model.lora_dtype": "float32"}
_FSDP = {"launch.nproc": 8, "train.strategy": "fsdp", "train.fsdp_version": 2}
_ZERO = {"launch.nproc": 8, "train.precision": "bf16-mixed", "train.autocast": False}
SETTINGS = {
    "bf16": {},
    "fp32": {"train.precision": "fp32"},
    "mixed": {"train.precision": "bf16-mixed"},
    "cast": {"train.precision": "bf16-mixed", "train.autocast": False},
    "autocast": {"train.autocast": True},
    "eager": {"train.attention": "eager"},
    "checkpointed": {"train.activation_checkpointing": True},
    "accumulated": {"train.grad_accum": 2},
    "synced": {"train.sync_each_batch": True},
    "small": {"train.batch_size": 1, "train.seq_len": 256},
    "large": {"train.batch_size": 16},
    "foreach": {"optimizer.impl": "foreach"},
    "loop": {"optimizer.impl": "loop"},
    "sgd": {"optimizer.name": "sgd", "optimizer.momentum": 0.9, "optimizer.impl": "foreach"},
    "adafactor": {"optimizer.name": "adafactor", "optimizer.impl": "loop"},
    "8-bit-adam": {"optimizer.name": "adamw_8bit"},
    "evaluated": {"train.eval_batch_size": 32},
    "last-layer": {"model.trained_layers": 1},
    "lora": _LORA | {"model.lora_targets": ["q_proj", "v_proj"]},
    "lora-everywhere": _LORA | {"model.lora_targets": "all-linear", "model.lora_dropout": 0.05},
    "bf16-adapters": {"model.lora_dtype": "bfloat16"},
    "saved-head": {"model.saved_modules": ["lm_head", "embed_tokens"]},
    "4-bit": {"model.method": "qlora", "model.double_quant": True},
    "8-bit": {"model.method": "qlora", "model.quant_bits": 8},
    "unprepared": {"model.kbit_upcast": False},
    "ddp": {"launch.nproc": 8},
    "fsdp1": _FSDP | {"train.fsdp_version": 1},
    "fsdp2": _FSDP,
    "unresharded": {"train.reshard": False},
    "hybrid": {"train.shard_group": 4},
    "tensor": {"train.tensor_parallel": 4, "train.sequence_parallel": False},
    "sequence": {"train.tensor_parallel": 4, "train.sequence_parallel": True},
    **{f"zero{stage}": _ZERO | {"train.strategy": f"zero{stage}"} for stage in (1, 2, 3)},
    **{name: {"train.objective": name} for name in ("orpo", "reward")},
    # These of TRL's trainers never hold all logits.
    **{name: {"train.objective": name, "train.loss": "fused"} for name in ("dpo", "kto", "grpo")},
    "distill": {"train.objective": "distill", "models.teacher": "same"},
}

_USUAL = ["bf16", "mixed", "mixed eager", "large checkpointed"]
_SHARDED = ["small", "small foreach", "bf16", "large checkpointed", "small cast", "small accumulated"]
_TUNING = {
    "llama": [
        *_USUAL,
        *("fp32", "large", "eager", "large mixed checkpointed", "accumulated", "last-layer", "small evaluated"),
        *(f"small {optimizer}" for optimizer in ("bf16", "foreach", "loop", "sgd", "adafactor", "8-bit-adam")),
        *("lora", "lora bf16-adapters", "lora autocast", "lora small saved-head", "lora small evaluated"),
        *("lora-everywhere", "lora-everywhere autocast", "lora-everywhere large checkpointed"),
        *("lora-everywhere 4-bit autocast", "lora 4-bit unprepared", "lora 4-bit autocast large checkpointed"),
        *("lora 8-bit autocast", "lora 8-bit unprepared", "lora-everywhere 8-bit autocast large checkpointed"),
        *("ddp small", "ddp mixed accumulated"),
        *(f"{version} {more}" for version in ("fsdp1", "fsdp2") for more in _SHARDED),
        *("fsdp1 unresharded", "fsdp2 unresharded", "fsdp2 hybrid small", "fsdp2 small accumulated synced"),
        *("fsdp1 small cast accumulated", "fsdp2 small cast accumulated"),
        *(f"fsdp2 cast {split} {size}" for split in ("tensor", "sequence") for size in ("large", "large checkpointed")),
        *(f"zero{stage} {more}" for stage in (1, 2, 3) for more in ("small", "large", "small accumulated foreach")),
        *("zero3 lora bf16-adapters checkpointed", "zero3 lora bf16-adapters large"),
    ],
    "llama-3.2": [
        *("bf16", "mixed", "small", "small accumulated", "fsdp2 small", "zero2 small", "zero3 small"),
        *(f"{objective} autocast checkpointed" for objective in ("dpo", "orpo", "kto", "grpo", "distill")),
        *("dpo checkpointed", "dpo lora autocast", "distill checkpointed"),
    ],
    "deep llama": [f"{version} lora bf16-adapters large checkpointed" for version in ("fsdp1", "fsdp2")],
    "llama scorer": ["reward autocast"],
    "gpt_bigcode": ["bf16", "autocast checkpointed", "lora-everywhere 4-bit unprepared autocast large checkpointed"],
    **dict.fromkeys(("qwen3", "gemma2", "gpt2", "bert", "t5", "whisper", "vit", "mixtral"), _USUAL),
}

SEEN_DRAWS, HELD_OUT_DRAWS = range(60), range(60, 120)  # a term was corrected after the first were seen
_CHOICES = (
    ["bf16", "mixed", "autocast"],
    ["small", "bf16", "large"],
    ["bf16", "bf16", "eager"],
    ["bf16", "checkpointed"],
    ["bf16", "accumulated"],
    ["bf16", "foreach"],
    ["bf16", "bf16", "ddp", "fsdp1", "fsdp2", "zero2", "zero3", "lora-everywhere", "lora-everywhere 4-bit autocast"],
)


def _case(models, model, settings, is_held_out=False):
    job = dict(STEP)
    for name in settings.split():
        job |= SETTINGS[name]
    return Case(f"{model}: {settings}", models[model], job, is_held_out)


def _drawn(seed):
    """Another model, with settings drawn at random."""
    draw = random.Random(seed)
    names = [name for name in map(draw.choice, _CHOICES) if name != "bf16"]
    return _case(OTHER_MODELS, draw.choice(sorted(OTHER_MODELS)), " ".join(names) or "bf16", seed in HELD_OUT_DRAWS)


def _all_cases():
    tuning = [_case(MODELS, model, settings) for model, runs in _TUNING.items() for settings in runs]
    unique = {}
    for case in (*tuning, *map(_drawn, (*SEEN_DRAWS, *HELD_OUT_DRAWS))):
        unique.setdefault(case.name, case)
    return list(unique.values())


CASES = _all_cases()
