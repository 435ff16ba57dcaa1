"""job.settings. tests/test_rules.py shows each rule to the library that it speaks for."""

import pytest

from preflight import engine
from preflight.records.model import ModelSize, WeightsFile
from preflight.records.script import ScriptFacts
from preflight.records.sizes import Sizes
from tests.checks.cuda import cards, foreign
from tests.support import facts_for, text_of

TRAINER = {"launch.nproc": 2, "train.framework": "transformers"}
V100 = {"gpus": [cards("Tesla V100", "7.0", count=2)]}
OLD_TORCH = {"torch": {"version": "2.1.2"}}
SCALED = TRAINER | {"train.grad_scaler": True, "train.strategy": "ddp"}
HALF = SCALED | {"model.dtype": "float16", "model.method": "full"}
ZERO3 = TRAINER | {"train.strategy": "zero3", "model.device_map": "auto"}
DEEPSPEED_BF16 = TRAINER | {"train.precision": "bf16-mixed", "train.autocast": False, "train.strategy": "zero2"}
DEEPSPEED = {"requires.packages": ["deepspeed"], "launch.nproc": 4}
GRPO = {"train.framework": "trl", "train.objective": "grpo", "train.batch_size": 1, "train.grad_accum": 4}
TRL = {"packages": {"trl": "1.21.0"}}
QLORA_FSDP = TRAINER | {"model.method": "qlora", "model.quant_storage": "uint8"}
QLORA_FSDP |= {"train.strategy": "fsdp", "train.fsdp_version": 1}


def judged(job, machine=None, sizes=None):
    facts = facts_for(foreign(job) if isinstance(job, dict) else job, machine)
    report = engine.report_on(facts._replace(sizes=sizes or facts.sizes))
    return next(verdict for verdict in report.checks if verdict.id == "job.settings")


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
        (GRPO | {"launch.nproc": 7, "generation.group_size": 8}, TRL, "fail", "generations"),
        (GRPO | {"launch.nproc": 7, "generation.group_size": 8}, {}, "warn", "generations"),  # TRL 0.14 divides nothing
        (
            GRPO | {"launch.nproc": 1, "train.batch_size": 3, "generation.batch_size": 8},
            TRL,
            "fail",
            "generation-batch",
        ),
        (QLORA_FSDP, {}, "fail", "quant-storage"),
        (QLORA_FSDP | {"train.fsdp_version": 2}, {}, "skip", None),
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
        ({"launch.nproc": 6, "train.tensor_parallel": 2, "train.pipeline_parallel": 2}, {}, "warn", "parallelism"),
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
