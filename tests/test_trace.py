import json
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.estimate.gpu import estimate_step
from preflight.records.errors import InputError
from preflight.records.request import Request
from preflight.records.units import GiB, MiB
from preflight.trace import trace_step
from tests.runner.virtual_gpu.harness import cuda_torch, has_cuda_torch
from tests.support import context_for, run_preflight

pytest.importorskip("torch")

DECODER_8B = {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
MODELS = """
import torch
from torch import nn

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 64)

    def forward(self, x):
        heads = self.project(x).unsqueeze(1)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)

class Broken(Attention):
    def forward(self, x):
        open("models.py", "w").close()
        raise ValueError("no such layer")

class Masked(Attention):
    def forward(self, x):
        return self.project(x[torch.arange(len(x), device=x.device) % 2 == 0])
"""


def traced(job):
    ctx = context_for(job)
    return ctx.job, trace_step(ctx, Request(machine="machine.yaml", python=sys.executable), lambda step: None)


@pytest.fixture
def models(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    return {"train.batch_size": 2, "model.input_shape": [4096, 64]}


@cuda_torch
def test_an_8b_decoder_takes_little_ram(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps(DECODER_8B))
    (tmp_path / "job.yaml").write_text("model.path: .\ntrain: {batch_size: 1, seq_len: 8192, precision: bf16-true}")
    # A fresh process in between: a child's peak RSS starts from its parent's.
    peak = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    peak += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    command = [sys.executable, "-c", peak, sys.executable, "-m", "preflight", "--config=job.yaml", "--format=json"]
    done = subprocess.run([*command, "--trace"], capture_output=True, text=True, cwd=tmp_path)
    formula = json.loads(run_preflight(*command[6:], cwd=tmp_path).stdout)["estimates"]["gpu"]
    gpu = json.loads(done.stdout)["estimates"]["gpu"]

    assert 100 * MiB < int(done.stderr.split()[-1]) * 1024 < 2 * GiB
    assert "traced activations" in gpu["terms"]
    assert gpu["parameters"] == 8_030_261_248
    assert gpu["allocated"] == pytest.approx(formula["allocated"], rel=0.1)


@cuda_torch
def test_it_follows_the_gpus_attention_and_scales_with_the_batch(models):
    """With dropout, the CPU keeps several 4096 × 4096 matrices a sample, of 64 MiB each. A GPU keeps none."""
    job, sizes = traced(models | {"model.factory": "models:Attention"})

    assert 4 * MiB < sizes.trace.activations < 32 * MiB
    doubled = sizes.trace.activations_for(job.with_values({"train.batch_size": 4}))
    assert doubled == pytest.approx(2 * sizes.trace.activations, rel=0.02)
    assert sizes.trace.activations_for(job.with_values({"train.precision": "bf16-true"})) is None


@cuda_torch
def test_a_cuda_torch_traces_on_the_virtual_gpu_where_shapes_may_follow_values(models, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")  # a check may run inside any rank
    job, sizes = traced(models | {"model.factory": "models:Masked"})

    sample_bytes = 4096 * 64 * 4
    assert 3 * sample_bytes < sizes.trace.activations < 16 * sample_bytes
    assert sizes.trace.activations_for(job.with_values({"train.batch_size": 4})) == pytest.approx(
        2 * sizes.trace.activations, rel=0.02
    )


@cuda_torch
def test_adapters_are_all_that_is_trained(models):
    _, sizes = traced(models | {"model.factory": "models:Attention", "model.method": "lora", "model.lora_rank": 4})
    assert (sizes.trace.parameters, sizes.trace.trainable_parameters) == (64 * 65, 2 * 64 * 4)


@cuda_torch
def test_a_failure_says_why_and_leaves_the_formula_and_the_files(models):
    job, sizes = traced(models | {"model.factory": "models:Broken", "model.params": "1B"})

    assert sizes.trace is None and Path("models.py").read_text() == MODELS
    assert "no such layer (models.py:17)" in sizes.notes[-1].text
    assert estimate_step(job, sizes).expected > 12 * 10**9


@pytest.mark.skipif(has_cuda_torch(), reason="this torch is built for CUDA")
def test_a_torch_without_cuda_is_told_what_to_install(models):
    assert "CUDA build of torch" in traced(models | {"model.factory": "models:Attention"})[1].notes[-1].fix


@pytest.mark.parametrize(
    ("job", "why"), [({"train.batch_size": 1}, "no model"), ({"model.path": "x", "model.method": "qlora"}, "quantized")]
)
def test_what_no_trace_can_show_is_said(job, why):
    assert why in traced(job)[1].notes[-1].text


def test_a_factory_must_name_a_function():
    with pytest.raises(InputError, match="module:function"):
        traced({"model.factory": "models.py"})
