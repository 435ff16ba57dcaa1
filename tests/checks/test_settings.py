"""job.settings. Each rule is shown to the library that it speaks for, where that is installed."""

import argparse
import re
import sys
from types import SimpleNamespace

import pytest

from preflight import engine
from preflight.records.model import ModelSize, WeightsFile
from preflight.records.script import ScriptFacts
from preflight.records.sizes import Sizes
from preflight_checks.settings.refusals import REFUSALS
from tests.checks.cuda import cards, foreign
from tests.runner.virtual_gpu.harness import cuda_torch
from tests.support import facts_for, run_preflight, text_of

TRAINER = {"launch.nproc": 2, "train.framework": "transformers"}
V100 = {"gpus": [cards("Tesla V100", "7.0", count=2)]}
OLD_TORCH = {"torch": {"version": "2.1.2"}}
SCALED = TRAINER | {"train.grad_scaler": True, "train.strategy": "ddp"}
HALF = SCALED | {"model.dtype": "float16", "model.method": "full"}
ZERO3 = TRAINER | {"train.strategy": "zero3", "model.device_map": "auto"}
DEEPSPEED_BF16 = TRAINER | {"train.precision": "bf16-mixed", "train.autocast": False, "train.strategy": "zero2"}
DEEPSPEED = {"requires.packages": ["deepspeed"], "launch.nproc": 4}
GRPO = {"train.framework": "trl", "train.objective": "grpo", "train.batch_size": 1, "train.grad_accum": 4}


def judged(job, machine=None, sizes=None):
    facts = facts_for(foreign(job) if isinstance(job, dict) else job, machine)
    report = engine.report_on(facts._replace(sizes=sizes or facts.sizes))
    return next(verdict for verdict in report.checks if verdict.id == "job.settings")


def refused(name):
    """Expect the error that the table quotes."""
    error = next(refusal.error for refusal in REFUSALS if refusal.name == name)
    return pytest.raises(Exception, match=re.escape(error))


@pytest.mark.parametrize(
    ("job", "machine", "status", "subject"),
    [
        (TRAINER | {"train.tf32": True}, V100, "fail", "tf32"),
        (TRAINER | {"train.tf32": True}, {}, "skip", None),
        (TRAINER | {"train.tf32": True, "train.framework": "lightning"}, V100, "skip", None),
        (TRAINER | {"train.tf32": True}, {"gpus": None}, "skip", None),
        (DEEPSPEED_BF16, V100 | OLD_TORCH, "fail", "bf16"),
        (DEEPSPEED_BF16, V100, "skip", None),
        (HALF, {}, "fail", "fp16-weights"),
        (HALF | {"model.dtype": "bfloat16"}, {}, "fail", "bf16-weights"),
        (HALF | {"model.method": "lora"}, {}, "skip", None),
        (HALF | {"train.strategy": "zero2"}, {}, "skip", None),
        (HALF | {"train.framework": "llamafactory"}, {}, "skip", None),
        (SCALED | {"model.method": "lora", "model.lora_dtype": "float16"}, {}, "fail", "fp16-adapters"),
        (ZERO3, {}, "fail", "zero3-device-map"),
        (ZERO3 | {"model.device_map": "cuda"}, {}, "warn", "zero3-device-map"),
        (ZERO3 | {"train.strategy": "ddp"}, {}, "warn", "device-map-ranks"),
        (ZERO3 | {"train.strategy": "ddp", "launch.nproc": 1}, {}, "skip", None),
        (TRAINER | {"loader.persistent_workers": True, "loader.num_workers": 0}, {}, "fail", "persistent-workers"),
        (TRAINER | {"loader.prefetch_factor": 2, "loader.num_workers": 0}, {}, "fail", "prefetch"),
        (TRAINER | {"loader.num_workers": 0}, {}, "skip", None),
        (GRPO | {"generation.group_size": 1}, {}, "fail", "group-size"),
        (GRPO | {"launch.nproc": 7, "generation.group_size": 8}, {}, "fail", "generations"),
        (GRPO | {"launch.nproc": 2, "generation.group_size": 8}, {}, "skip", None),
        (
            GRPO | {"launch.nproc": 2, "generation.group_size": 8},
            {"packages": {"trl": "0.16.1"}},
            "fail",
            "generations",
        ),
        (GRPO | {"generation.group_size": 8}, {}, "skip", None),  # the config alone does not give the ranks
        (DEEPSPEED | {"train.global_batch_size": 30, "train.batch_size": 2}, {}, "fail", "global-batch"),
        (DEEPSPEED | {"train.global_batch_size": 30}, {}, "fail", "global-batch"),
        (DEEPSPEED | {"train.global_batch_size": 32, "train.batch_size": 2}, {}, "skip", None),
        ({"launch.nproc": 4, "train.global_batch_size": 30, "train.batch_size": 2}, {}, "skip", None),
        ({"launch.nproc": 6, "train.tensor_parallel": 2, "train.pipeline_parallel": 2}, {}, "fail", "parallelism"),
        ({"launch.nproc": 8, "train.tensor_parallel": 8, "model.path": "gpt2"}, {}, "warn", "heads"),
    ],
)
def test_refusals(job, machine, status, subject):
    verdict = judged(job, machine)
    assert (verdict.status, verdict.findings[0].subject) == (status, subject)
    for finding in verdict.problems:
        assert finding.fixes
        for fix in filter(lambda fix: fix.set, finding.fixes):
            assert not judged(job | fix.set, machine).problems


def test_a_guess_only_warns():
    assert judged(foreign(TRAINER, {"train.tf32": True}), V100).status == "warn"


@pytest.mark.parametrize("guessed", [{"train.grad_accum": 1}, {"launch.nproc": 3}, {"launch.nnodes": 1}])
def test_a_guess_contradicts_no_batch(guessed):
    stated = DEEPSPEED | {"train.global_batch_size": 32, "train.batch_size": 2, "train.grad_accum": 1}
    assert judged(stated).status == "fail"
    assert judged(foreign(stated, guessed)).status == "skip"


PICKLED = Sizes(checkpoint=WeightsFile("torch", 0, 0, None, None, ("argparse.Namespace",)))
LOADS = ScriptFacts(plain_load="train.py:3")


@pytest.mark.parametrize(
    ("script", "machine", "status"),
    [
        (LOADS, {}, "fail"),
        (LOADS, {"torch": {"version": "2.5.1"}}, "skip"),
        (LOADS, {"env": {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}}, "skip"),
        (ScriptFacts(), {}, "skip"),
    ],
)
def test_a_pickled_object_under_weights_only(script, machine, status):
    verdict = judged(foreign({"model.checkpoint": "start.pt"}, script=script), machine, PICKLED)
    assert verdict.status == status
    assert ("argparse.Namespace" in text_of(verdict)) == (status == "fail")


def test_bin_weights_under_an_old_torch():
    sizes = Sizes(ModelSize(10**6, "headers", weights=WeightsFile("torch", 4 * 10**6, 4 * 10**6, 10**6, "float32")))
    assert judged(TRAINER, OLD_TORCH | {"packages": {"transformers": "4.52.1"}}, sizes).status == "warn"
    assert judged(TRAINER, OLD_TORCH | {"packages": {"transformers": "4.51.3"}}, sizes).status == "skip"


def test_torch_refuses_what_the_table_says(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    torch.save({"args": argparse.Namespace()}, tmp_path / "start.pt")
    with refused("weights-only"):
        torch.load(tmp_path / "start.pt")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.warns(UserWarning):
        assert torch.load(tmp_path / "start.pt")
    with refused("persistent-workers"):
        torch.utils.data.DataLoader([0], persistent_workers=True)

    weight, scaler = torch.nn.Parameter(torch.ones(2, dtype=torch.float16)), torch.amp.GradScaler("cpu")
    scaler.scale(weight.float().sum()).backward()
    for name in ("fp16-weights", "fp16-adapters"):
        with refused(name):
            scaler.step(torch.optim.SGD([weight]))


@cuda_torch
def test_cuda_cannot_unscale_bf16(tmp_path):
    script = """
import torch
weight, scaler = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16, device="cuda")), torch.amp.GradScaler()
scaler.scale(weight.float().sum()).backward()
scaler.step(torch.optim.SGD([weight]))
"""
    (tmp_path / "train.py").write_text(script)
    done = run_preflight("measure", "--gpu", "a100-80gb", "--", sys.executable, "train.py", cwd=tmp_path)
    assert next(one.error for one in REFUSALS if one.name == "bf16-weights") in " ".join(done.stdout.split())


def test_transformers_refuses_what_the_table_says(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations import accelerate
    from transformers.utils import import_utils

    with refused("tf32"):  # no GPU is one that is too old
        transformers.TrainingArguments(tmp_path, tf32=True, use_cpu=True)
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: False)
    with refused("bf16"):
        transformers.TrainingArguments(tmp_path, bf16=True)
    with refused("prefetch"):
        transformers.TrainingArguments(tmp_path, dataloader_prefetch_factor=2, use_cpu=True)
    monkeypatch.setattr(accelerate, "is_deepspeed_zero3_enabled", lambda: True)
    with refused("zero3-device-map"):
        accelerate.check_and_set_device_map("auto")
    monkeypatch.setattr(import_utils, "is_torch_greater_or_equal", lambda version: False)
    with refused("pickled-weights"):
        import_utils.check_torch_load_is_safe()


def test_accelerate_refuses_a_spread_model(monkeypatch):
    accelerate, torch = pytest.importorskip("accelerate"), pytest.importorskip("torch")
    model = torch.nn.Linear(2, 2)
    model.hf_device_map = {"first": 0, "second": 1}
    monkeypatch.setattr(accelerate.Accelerator, "distributed_type", accelerate.DistributedType.NO)
    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(accelerate.Accelerator, "distributed_type", accelerate.DistributedType.MULTI_GPU)
    with refused("device-map-ranks"):
        accelerator.prepare(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.cuda_torch
@pytest.mark.parametrize(("batch", "accumulation", "group"), [(1, 4, 8), (2, 4, 8), (3, 2, 4), (3, 1, 3), (2, 1, 1)])
def test_trl_agrees_on_groups(tmp_path, batch, accumulation, group):
    trl = pytest.importorskip("trl")
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    try:
        accepted = bool(trl.GRPOConfig(tmp_path, num_generations=group, use_cpu=True, bf16=False, **sizes))
    except ValueError:
        accepted = False
    job = {"launch.nproc": 1, "train.batch_size": batch, "train.grad_accum": accumulation}
    verdict = judged(GRPO | job | {"generation.group_size": group}, {"packages": {"trl": trl.__version__}})
    assert (verdict.status != "fail") == accepted


@pytest.mark.parametrize("whole", [8, 12, 30, 32])
@pytest.mark.parametrize(("batch", "accumulation"), [(2, 4), (2, None), (None, 4), (None, None)])
def test_deepspeed_agrees_on_batches(whole, batch, accumulation):
    config = pytest.importorskip("deepspeed.runtime.config").DeepSpeedConfig
    given = SimpleNamespace(world_size=4, train_batch_size=whole)
    given.train_micro_batch_size_per_gpu, given.gradient_accumulation_steps = batch, accumulation
    config._set_batch_related_parameters(given)
    try:
        config._batch_assertion(given)
        accepted = True
    except AssertionError:
        accepted = False
    job = {"train.global_batch_size": whole, "train.batch_size": batch, "train.grad_accum": accumulation}
    verdict = judged(DEEPSPEED | {key: value for key, value in job.items() if value})
    assert (verdict.status != "fail") == accepted
