"""Configs and flags of the user's own invention, and files that are no configs."""

import os

import pytest

from preflight.fixes.writing import spell
from preflight.records.errors import InputError
from tests.job.dialects.support import check, context, launched, said, shown, write
from tests.support import verdicts


def job_from(text, **options):
    return context(write("train.yaml", text), **options).job


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("eval: {batch_size: 99}\nfit: {loader: {batch_size: 4}}", {"train.batch_size": 4}),
        (
            "eval_batch_size: 99\nval_loader: {num_workers: 9}\nlr: 1",
            {"train.batch_size": None, "loader.num_workers": 0},
        ),
        ("batch_size: {train: 4, val: 99}", {"train.batch_size": 4}),
        ("SOLVER: {IMS_PER_BATCH: 16}\nnum_gpus: 4", {"train.batch_size": 4}),
        (
            "datasets: {train: {num_worker_per_gpu: 6, gt_size: 64}}",
            {"loader.num_workers": 6, "loader.sample_shape": (3, 64, 64)},
        ),
        ("precision: amp_bf16\nfsdp_config: {a: 1}", {"train.precision": "bf16-mixed", "train.strategy": "fsdp"}),
        ("lr: 1\nfsdp: {enabled: false}", {"train.strategy": "ddp"}),
        ("optimizer: {name: decoupled_lionw, lr: 1}", {"optimizer.name": "lion"}),
        ("model: {n_layer: 2, n_embd: 100, n_head: 4}", {"model.params": 240_000}),
        (
            "model: {n_layer: 2, n_embd: 100, n_head: 4, vocab_size: 1000, lr: 1}",
            {"model.config": {"n_layer": 2, "n_embd": 100, "n_head": 4, "vocab_size": 1000}},
        ),
        ("tokenizer: {model_name: a/b}\nnetwork: {type: lora}", {"model.path": None, "model.method": "lora"}),
        ("stages: [{name: warm, data: {batch_size: 4}}]", {"train.batch_size": 4}),
        ("n: 2\nloader: {size: 3}\nbatch_size: !ref <n> * <loader[size]>", {"train.batch_size": 6}),
        ("root: /data\nname: birds\ndata_dir: !ref <root>/<name>\nlr: 1", {"dataset.path": "/data/birds"}),
        ("opt_class: !name:torch.optim.SGD\n  lr: 1", {"optimizer.name": "sgd"}),
        ("model: $MODELS/Qwen3-8B\nlr: 1", {"model.path": "Qwen3-8B"}),
        ("model: my_net\npretrained: w/init.pth", {"model.path": None, "model.checkpoint": "w/init.pth"}),
        ("train_batch_size: 4\nlr: 1", {"train.batch_size": 4, "train.global_batch_size": None}),
        ("trainer: {epochs: 3, devices: 2}\nlr: 1", {"launch.nproc": 2, "train.epochs": 3}),
        (
            "a: {b: 4}\nbatch_size: ${a.b}\nloader: {n: 3, num_workers: '${.n}'}",
            {"train.batch_size": 4, "loader.num_workers": 3},
        ),
        ("batch_size: ${oc.env:SURELY_UNSET,4}", {"train.batch_size": 4}),
    ],
)
def test_conventional_keys(text, expected):
    check(job_from(text), expected)


@pytest.mark.parametrize(
    "text",
    [
        "base_model: a/b\nbatch_size: 128\nmicro_batch_size: 4\nlora_r: 8",
        "base_model: a/b\ndatasets: [x]\nbatch_size: 4",
        "distributed_type: ddp\nbatch_size: 4",
        "model: {target: my.Net, params: {width: 3}}\ndataloader: {batch_size: 4}",
        "model_name: a/b\ntrain: {micro_batch_size: 4}",
        "model_name_or_path: a/b\ndataset_name: c\nbatch_size: 4",
        "imgsz: 640\ndata: coco.yaml\nbatch_size: 4",
    ],
)
def test_borrowing_a_frameworks_key_does_not_bring_its_defaults(text):
    job = job_from(text)
    assert (str(*job.sources), job.train.batch_size) == ("train.yaml (your own format)", 4)


def test_an_exact_job_key_is_stated_and_a_conventional_one_guessed():
    job = job_from("train: {batch_size: 4, lr: 1, loss: mse}\nnum_workers: 2")
    assert [job.origin(key) for key in ("train.batch_size", "loader.num_workers", "train.loss")] == [
        "stated",
        "guessed",
        "default",
    ]


def test_a_guess_alone_fails_nothing():
    job = job_from("model: {n_layer: 200, n_embd: 20000, n_head: 4}\nbatch_size: 4")
    assert verdicts(job)["memory.gpu"].status == "warn"


@pytest.mark.parametrize("value", ["???", "${nowhere}", "${batch_size}", "${mul:2,4}", "$BATCH", "<BATCH>"])
def test_a_value_that_only_the_run_knows_loses_only_itself(value):
    job = job_from(f"batch_size: '{value}'\nnum_workers: 2")
    check(job, {"train.batch_size": None, "loader.num_workers": 2})
    assert "batch_size is not known before the run" in said(job)


def test_base_files_are_followed():
    write("base.yaml", "batch_size: 2\nnum_workers: 3")
    job = job_from("_BASE_: [base.yaml, gone.yaml]\nbatch_size: 4")
    check(job, {"train.batch_size": 4, "loader.num_workers": 3})
    assert "gone.yaml: no such file" in said(job)


def test_a_cycle_of_base_files_is_refused():
    write("base.yaml", "extends: train.yaml")
    with pytest.raises(InputError, match="inherits from itself"):
        job_from("extends: base.yaml\nbatch_size: 4")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_is_not_opened():
    os.mkfifo("base.yaml")
    assert "base.yaml: no such file" in said(job_from("extends: base.yaml\nbatch_size: 4"))


def test_a_fix_uses_the_users_own_key_or_none():
    ctx = context(write("train.yaml", "Data: {batchSize: 8}\noptimizer: adamw"))
    changes = {"train.batch_size": 4, "optimizer.name": "adamw_8bit"}
    assert spell(changes, ctx.job, ctx.what_if(changes).job) == "Data:\n  batchSize: 4"


def test_flags_are_guesses():
    spec = launched("python train.py --batch-size 24 --eval_batch_size 99 --amp").job
    assert shown(spec.settings["train.batch_size"]) == (24, "guessed", "train.py: --batch-size")
    assert spec.value("train.precision") == "fp16-mixed"


def test_a_training_config_that_tells_no_size_says_so():
    assert "tells the job's size" in said(job_from("lr: 0.1"))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("on: push\njobs: {train: {steps: []}}", "CI workflow"),
        ('{"architectures": ["Llama"], "model_type": "llama"}', "model.path"),
        ("memory: {total: 1GiB}", "--machine"),
        ("train: a\nval: b\nnames: [gull]", "YOLO dataset"),
        ("server: {port: 80, workers: 4}", "no key names"),
        ("- a\n- b", "no keys"),
    ],
)
def test_a_file_that_is_no_training_config_is_told_so(text, kind):
    with pytest.raises(InputError, match=f"train.yaml: this is not a training config.*{kind}"):
        job_from(text)
