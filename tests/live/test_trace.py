import json
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.estimate.gpu import estimate_step
from preflight.live.trace import trace_step
from preflight.records.errors import InputError
from preflight.records.units import GiB, MiB
from tests.measure.virtual.harness import cuda_torch, has_cuda_torch
from tests.support import context_for, run_preflight

pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]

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

class Sparse(Attention):
    def forward(self, x):
        return self.project(x[x.sum(-1) > 0])

class Masked(Attention):
    def forward(self, x):
        return self.project(x[torch.arange(len(x), device=x.device) % 2 == 0])
"""


def traced(job):
    ctx = context_for(job)
    return ctx.job, trace_step(ctx, sys.executable, lambda step: None)


@pytest.fixture
def models(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    return {"train.batch_size": 2, "model.input_shape": [4096, 64]}


@pytest.mark.parametrize("name", ["cnn", "unet", "transformer"])
def test_it_matches_a_real_step(name, monkeypatch):
    from benchmarks.trace.real import job_of, real_peak

    monkeypatch.chdir(ROOT)
    assert estimate_step(*traced(job_of(name))).expected == pytest.approx(real_peak(name), rel=0.1)


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
def test_an_8b_decoder_takes_under_a_gib(tmp_path):
    pytest.importorskip("transformers")
    from benchmarks.trace.__main__ import DECODER_8B

    (tmp_path / "config.json").write_text(json.dumps(DECODER_8B))
    (tmp_path / "job.yaml").write_text("model.path: .\ntrain: {batch_size: 1, seq_len: 8192, precision: bf16-true}")
    # A fresh process in between: a child's peak RSS starts from its parent's.
    peak = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    peak += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
    command = [sys.executable, "-c", peak, sys.executable, "-m", "preflight", "--config=job.yaml", "--format=json"]
    done = subprocess.run([*command, "--trace"], capture_output=True, text=True, cwd=tmp_path)
    formula = json.loads(run_preflight(*command[6:], cwd=tmp_path).stdout)["estimates"]["gpu"]
    gpu = json.loads(done.stdout)["estimates"]["gpu"]

    assert 100 * MiB < int(done.stderr.split()[-1]) * 1024 < GiB
    assert "traced activations" in gpu["terms"]
    assert gpu["parameters"] == 8_030_261_248
    assert gpu["allocated"] == pytest.approx(formula["allocated"], rel=0.1)


def test_it_follows_the_gpus_attention_and_scales_with_the_batch(models):
    """With dropout, the CPU keeps several 4096 × 4096 matrices a sample, of 64 MiB each. A GPU keeps none."""
    job, sizes = traced(models | {"model.factory": "models:Attention"})

    assert 4 * MiB < sizes.trace.activations < 32 * MiB
    doubled = sizes.trace.activations_for(job.with_values({"train.batch_size": 4}))
    assert doubled == pytest.approx(2 * sizes.trace.activations, rel=0.02)
    assert sizes.trace.activations_for(job.with_values({"train.precision": "bf16-true"})) is None


@cuda_torch
def test_a_cuda_torch_traces_on_the_virtual_gpu_where_shapes_may_follow_values(models):
    job, sizes = traced(models | {"model.factory": "models:Masked"})

    sample_bytes = 4096 * 64 * 4
    assert 3 * sample_bytes < sizes.trace.activations < 16 * sample_bytes
    assert sizes.trace.activations_for(job.with_values({"train.batch_size": 4})) == pytest.approx(
        2 * sizes.trace.activations, rel=0.02
    )


@pytest.mark.skipif(has_cuda_torch(), reason="the virtual GPU has values")
def test_a_failure_says_why_and_leaves_the_formula(models):
    job, sizes = traced(models | {"model.factory": "models:Sparse", "model.params": "1B"})

    assert sizes.trace is None
    assert "depends on a tensor's values (models.py:16)" in sizes.notes[-1].text
    assert estimate_step(job, sizes).expected > 12 * 10**9


@pytest.mark.parametrize(
    ("job", "why"), [({"train.batch_size": 1}, "no model"), ({"model.path": "x", "model.method": "qlora"}, "quantized")]
)
def test_what_no_trace_can_show_is_said(job, why):
    assert why in traced(job)[1].notes[-1].text


def test_a_factory_must_name_a_function():
    with pytest.raises(InputError, match="module:function"):
        traced({"model.factory": "models.py"})
