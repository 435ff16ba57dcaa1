"""What holds for every dialect: its sample is read, however it is saved, and its fixes read back."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from preflight.fixes.remedies import REMEDIES
from preflight.fixes.writing import can_apply, spell
from preflight.inputs.documents import parse_document
from preflight.job.dialects.recognise import DIALECTS
from tests.job.dialects.support import SAMPLES, check, context, data_of, write
from tests.support import overlay

EXPECTED = {
    "torchtune": {
        "model.path": "qwen2.5-1.5b-base",
        "model.method": "lora",
        "model.lora_rank": 32,
        "model.lora_targets": ("q_proj", "output_proj", "w1", "w2", "w3"),
        "model.lora_dtype": "bfloat16",
        "train.batch_size": 4,
        "train.seq_len": 1024,
        "train.precision": "bf16-true",
        "train.loss": "chunked",
        "optimizer.impl": "fused",
    },
    "axolotl": {
        "launch.nproc": 8,
        "model.method": "full",
        "model.load": "direct",
        "train.batch_size": 4,
        "train.precision": "bf16-true",
        "train.autocast": True,
        "loader.num_workers": 8,
        "loader.prefetch_factor": 256,
    },
    "llamafactory": {
        "launch.nproc": 8,
        "train.batch_size": 4,
        "train.seq_len": 2048,
        "train.padded": False,
        "train.precision": "bf16-mixed",
        "train.activation_checkpointing": True,
        "loader.num_workers": 2,
    },
    "llamafactory_v1": {"train.batch_size": 4, "train.grad_accum": 2, "train.strategy": "fsdp"},
    "trl": {
        "launch.nproc": 1,
        "model.method": "full",
        "train.precision": "bf16-true",
        "train.attention": "eager",
        "train.keep_checkpoints": 3,
        "optimizer.impl": "foreach",
        "loader.num_workers": 0,
    },
    "deepspeed": {
        "train.batch_size": 4,
        "train.precision": "bf16-mixed",
        "train.strategy": "zero2",
        "train.offload": "optimizer",
        "optimizer.name": "adamw",
    },
    "accelerate": {
        "launch.nproc": 4,
        "launch.nnodes": 2,
        "launch.master_addr": "10.0.0.1",
        "train.precision": "bf16-mixed",
        "train.strategy": "fsdp",
        "train.offload": "all",
    },
    "litgpt": {
        "model.path": "Qwen/Qwen2.5-7B",
        "model.method": "lora",
        "model.lora_targets": ("q_proj", "k_proj"),
        "train.grad_accum": 8,
        "train.strategy": "ddp",
        "train.activation_checkpointing": False,
        "loader.num_workers": 3,
    },
    "lightning": {"launch.nproc": 2, "train.batch_size": 4, "train.precision": "fp16-mixed", "loader.num_workers": 6},
    "ldm": {
        "model.checkpoint": "video.ckpt",
        "model.load": "copy",
        "train.batch_size": 4,
        "train.grad_accum": 2,
        "train.precision": "fp16-mixed",
        "loader.num_workers": 8,
        "loader.sample_shape": (3, 8, 320, 512),
    },
    "hydra": {"train.batch_size": 4, "launch.nproc": 2, "train.precision": "fp32"},
    "torchtitan": {
        "model.path": "llama3-8B",
        "train.grad_accum": 2,
        "train.seq_len": 2048,
        "train.precision": "bf16-mixed",
        "train.strategy": "fsdp",
        "train.activation_checkpointing": "selective",
        "train.output_dir": "runs/titan",
    },
    "ultralytics": {
        "launch.nproc": 2,
        "train.batch_size": 4,
        "train.grad_accum": 8,
        "train.precision": "fp16-mixed",
        "dataset.cache": "ram",
        "loader.sample_shape": (3, 320, 320),
    },
    "nvdiffrecmc": {
        "train.batch_size": 4,
        "dataset.cache": "ram",
        "dataset.dtype": "float32",
        "requires.extensions": ("tinycudann",),
        "requires.libraries": ("libnvoptix.so.1",),
    },
    "verl": {
        "launch.nproc": 4,
        "train.objective": "grpo",
        "train.batch_size": 4,
        "train.grad_accum": 8,
        "train.seq_len": 1024,
        "train.strategy": "fsdp",
        "models.reference": "same",
        "generation.engine": "vllm",
        "generation.memory_fraction": 0.4,
        "generation.sleeps": True,
    },
    "swift": {
        "model.method": "full",
        "model.frozen": ("vision", "projector"),
        "train.grad_accum": 4,
        "train.precision": "bf16-true",
        "train.activation_checkpointing": True,
        "loader.num_workers": 1,
    },
    "megatron_swift": {"train.tensor_parallel": 2, "train.strategy": "zero1", "train.precision": "bf16-mixed"},
    "openrlhf": {"train.grad_accum": 8, "train.strategy": "zero3", "train.attention": "flash"},
    "megatron": {
        "model.config": {"num_layers": 12, "hidden_size": 1024, "num_attention_heads": 8, "vocab_size": 32000},
        "train.strategy": "zero1",
        "train.precision": "bf16-mixed",
        "train.activation_checkpointing": False,
        "loader.num_workers": 2,
    },
    "nanotron": {"train.tensor_parallel": 2, "train.precision": "bf16-mixed", "loader.num_workers": 0},
    "kohya": {
        "model.method": "lora",
        "model.lora_rank": 32,
        "model.dtype": "bfloat16",
        "model.input_shape": (3, 768, 512),
        "models.vae": "none",
        "train.batch_size": 4,
        "loader.num_workers": 8,
    },
    "diffusers": {"model.input_shape": (3, 768, 768), "train.precision": "fp16-mixed", "train.ema": True},
    "mmengine": {
        "train.batch_size": 4,
        "train.precision": "fp32",
        "optimizer.name": "sgd",
        "model.input_shape": (3, 192, 192),
        "loader.num_workers": 3,
    },
    "own": {"train.batch_size": 4, "train.grad_accum": 2, "train.precision": "fp16-mixed", "loader.num_workers": 6},
}
each_sample = pytest.mark.parametrize("sample", SAMPLES)


def values(path):
    return {key: setting.value for key, setting in context(path).job.settings.items()}


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.module)
def test_a_dialect_is_recognised_by_content(dialect):
    path = write("config", json.dumps(data_of(dialect.module)))
    assert str(*context(path).job.sources) == f"config ({dialect.name})"


@each_sample
def test_a_sample_is_read_without_complaint(sample):
    job = context(SAMPLES[sample]).job
    check(job, EXPECTED[sample])
    assert job.notes == ()


@each_sample
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_encoding_and_line_ends_do_not_matter(sample, encoding, tmp_path):
    saved = tmp_path / SAMPLES[sample].name
    saved.write_bytes(SAMPLES[sample].read_text().replace("\n", "\r\n").encode(encoding))
    assert values(saved) == values(SAMPLES[sample])


def rewritten(data, key, value):
    return {key(k): rewritten(v, key, value) if isinstance(v, dict) else value(v) for k, v in data.items()}


@each_sample
@pytest.mark.parametrize(
    ("key", "value"),
    [
        (str, lambda value: str(value) if isinstance(value, int) else value),
        (str, lambda value: f"{value}e0" if type(value) is int and value != 16 else value),
        (str, lambda value: float(value) if type(value) is int else value),
        (
            str.upper,
            lambda value: value.upper() if re.fullmatch(r"bf16.*|adamw.*|auto|full|cpu", str(value)) else value,
        ),
    ],
    ids=["quoted", "exponents", "floats", "capitals"],
)
def test_spelling_does_not_matter(sample, key, value):
    assert values(write("saved.yaml", rewritten(data_of(sample), key, value))) == values(SAMPLES[sample])


@each_sample
def test_an_offered_change_reads_back_from_the_users_own_file(sample):
    ctx = context(SAMPLES[sample])
    ladders = [*REMEDIES["gpu"](ctx.job, ctx.machine), *REMEDIES["host"](ctx.job, ctx.machine)]
    derived = ("train.grad_accum",) if ctx.job.train.global_batch_size else ()
    pasted = 0
    for move in (move for ladder in ladders for move in ladder[:2]):
        changed = ctx.what_if(move.changes).job
        lines = spell(move.changes, ctx.job, changed) if can_apply(move.changes, changed) else ""
        if not lines or not all(spell([key], ctx.job, changed) or key in derived for key in move.changes):
            continue  # said in words, as it is a change of the user's code
        data = data_of(sample)
        for key in move.changes:
            line = spell([key], ctx.job, changed)
            if re.match(r"export |# start|(tune|axolotl|litgpt) ", line):
                break
            text = f"{{{line}}}" if SAMPLES[sample].suffix == ".json" else line
            data = overlay(data, parse_document(text, SAMPLES[sample].name).data)
        else:
            check(context(write("changed.yaml", data)).job, dict(move.changes))
            pasted += 1
    assert pasted


@each_sample
def test_a_preflight_section_adds_what_the_file_lacks(sample):
    data = data_of(sample) | {"preflight": {"model.params": "1B", "train.batch_size": 3}}
    check(context(write("config.json", data)).job, {"model.params": 10**9, "train.batch_size": 3})


def test_only_the_dialect_in_use_is_imported():
    code = (
        "import sys; from preflight.job.configs import read_config; read_config(sys.argv[1]); "
        "print([name for name in sys.modules if name.startswith(('preflight.job.dialects.', 'hydra', 'omegaconf'))])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, SAMPLES["torchtitan"]], text=True)
    loaded = {name.rpartition(".")[2] for name in yaml.safe_load(printed)}
    assert loaded & {dialect.module for dialect in DIALECTS} == {"torchtitan"}
