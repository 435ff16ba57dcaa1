"""The formulas against torch's own steps, for what no published run covers: python -m benchmarks.gpu_memory.steps"""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu_memory.estimates import spread, tensors_alone
from preflight.records.units import MiB

_SMALL = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 1000}
_GATED = _SMALL | {"intermediate_size": 768, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}
_PLAIN = _SMALL | {"intermediate_size": 1024}
_TWO_SIDED = {"d_model": 256, "vocab_size": 1000, "decoder_start_token_id": 0, "pad_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 1024))
}
_T5 = {"d_model": 256, "d_ff": 1024, "num_layers": 2, "num_heads": 4, "vocab_size": 1000, "decoder_start_token_id": 0}


def _model(family, model_class, sizes, **more):
    return {"model_type": family, "architectures": [model_class], **sizes, **more}


MODELS = {
    "llama": _model("llama", "LlamaForCausalLM", _GATED),
    "llama, wide vocabulary": _model("llama", "LlamaForCausalLM", _GATED, vocab_size=16000, tie_word_embeddings=True),
    "qwen3": _model("qwen3", "Qwen3ForCausalLM", _GATED),
    "gemma2": _model("gemma2", "Gemma2ForCausalLM", _GATED, vocab_size=8000),
    "phi3": _model("phi3", "Phi3ForCausalLM", _GATED),
    "gpt2": _model("gpt2", "GPT2LMHeadModel", _SMALL),
    "gpt_neox": _model("gpt_neox", "GPTNeoXForCausalLM", _PLAIN),
    "opt": _model("opt", "OPTForCausalLM", _SMALL, ffn_dim=1024),
    "bert": _model("bert", "BertForMaskedLM", _PLAIN, vocab_size=8000),
    "bert classifier": _model("bert", "BertForSequenceClassification", _PLAIN),
    "t5": _model("t5", "T5ForConditionalGeneration", _T5),
    "bart": _model("bart", "BartForConditionalGeneration", _TWO_SIDED),
    "whisper": _model("whisper", "WhisperForConditionalGeneration", _TWO_SIDED, max_source_positions=750),
    "vit": _model("vit", "ViTForImageClassification", _PLAIN, image_size=224, patch_size=16),
    "mixtral": _model("mixtral", "MixtralForCausalLM", _GATED, num_local_experts=4, num_experts_per_tok=2),
}

_STEP = {"train.batch_size": 8, "train.seq_len": 256, "train.precision": "bf16-true", "optimizer.impl": "foreach"}
_LORA = {"model.method": "lora", "model.lora_rank": 8, "model.lora_targets": ["q_proj", "v_proj"]}
_ALL_LINEAR = _LORA | {"model.lora_targets": "all-linear", "model.lora_dropout": 0.1}
_CHECKPOINTED = {"train.activation_checkpointing": True}
_FEW_TOKENS = {"train.batch_size": 1, "train.seq_len": 32, "train.precision": "fp32"}
JOBS = {
    "bf16": {},
    "fp32": {"train.precision": "fp32"},
    "autocast": {"train.precision": "bf16-mixed"},
    "eager": {"train.attention": "eager"},
    "eager, autocast": {"train.attention": "eager", "train.precision": "bf16-mixed"},
    "checkpointed": _CHECKPOINTED,
    "checkpointed, eager": _CHECKPOINTED | {"train.attention": "eager"},
    "checkpointed, autocast": _CHECKPOINTED | {"train.precision": "bf16-mixed"},
    "accumulated": {"train.grad_accum": 2, "train.batch_size": 1},
    "tiny batch": {"train.batch_size": 1, "train.seq_len": 16},
    "tiny batch, fused": {"train.batch_size": 1, "train.seq_len": 16, "optimizer.impl": "fused"},
    "tiny batch, loop": {"train.batch_size": 1, "train.seq_len": 16, "optimizer.impl": "loop"},
    "sgd": {"train.batch_size": 1, "train.seq_len": 64, "optimizer.name": "sgd", "optimizer.momentum": 0.9},
    "ddp": _FEW_TOKENS | {"launch.nproc": 4},
    "fsdp": _FEW_TOKENS | {"launch.nproc": 4, "train.strategy": "fsdp"},
    "fsdp, larger batch": _FEW_TOKENS | {"launch.nproc": 4, "train.strategy": "fsdp", "train.batch_size": 16},
    "lora": _LORA,
    "lora, bf16 adapters": _LORA | {"model.lora_dtype": "bfloat16"},
    "lora everywhere": _ALL_LINEAR,
    "lora everywhere, autocast": _ALL_LINEAR | {"train.precision": "bf16-mixed"},
    "lora everywhere, checkpointed": _ALL_LINEAR | _CHECKPOINTED,
}

_USUAL = ("bf16", "fp32", "autocast", "eager", "checkpointed", "checkpointed, autocast")
CASES = [
    *(("cuda", "llama", job) for job in JOBS if "launch.nproc" not in JOBS[job]),
    *(("cpu", "llama", job) for job in JOBS if "launch.nproc" in JOBS[job]),
    *(("cuda", "llama, wide vocabulary", job) for job in ("bf16", "autocast", "accumulated", "tiny batch, fused")),
    *(("cuda", model, job) for model in MODELS if model[:5] not in ("llama", "mixtr") for job in _USUAL),
    *(("cuda", model, "lora everywhere") for model in ("gpt2", "bert", "t5")),
    *(("cpu", model, "fp32") for model in ("llama", "gpt2", "bert classifier", "vit", "mixtral")),
]


def compare(cases):
    """Yields each case with our estimate and torch's peak."""
    for device in ("cuda", "cpu"):
        chosen = [case for case in cases if case[0] == device]
        steps = [
            {"config": MODELS[model], "job": _STEP | JOBS[job] | {"launch.device": device}} for _, model, job in chosen
        ]
        for case, step, peak in zip(chosen, steps, _peaks(device, steps) if steps else (), strict=True):
            yield case, tensors_alone(step["config"], step["job"]), peak


def _peaks(device, steps):
    command = [sys.executable, "-m", "benchmarks.gpu_memory.torch_steps", device]
    done = subprocess.run(
        command, input=json.dumps(steps), stdout=subprocess.PIPE, text=True, check=True, cwd=Path(__file__).parents[2]
    )
    return [int(line) for line in done.stdout.split()]


def main(part=""):
    errors, outside = [], 0
    for case, estimate, peak in compare([case for case in CASES if part in " ".join(case)]):
        error, is_inside = 100 * (estimate.expected / peak - 1), estimate.low <= peak <= estimate.high
        errors.append(error)
        outside += not is_inside
        note = "" if is_inside else "  outside its range"
        print(f"{case[0]:5}{case[1]:24}{case[2]:31}{peak / MiB:7.1f} MiB {error:+6.1f}%  {estimate.phase}{note}")
    print(f"{spread(errors)}; {outside} outside their range")


if __name__ == "__main__":
    main(*sys.argv[1:2])
