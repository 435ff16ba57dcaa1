"""Configs that are written in Python."""

import pytest

from preflight.records.errors import InputError
from tests.job.dialects.support import check, context, fix, said, write

BASE = """
pipeline = [dict(type="RandomResizedCrop", scale=160)]
train_dataloader = dict(batch_size=32, num_workers=5, dataset=dict(pipeline=pipeline))
optim_wrapper = dict(optimizer=dict(type="SGD", momentum=0.9))
"""


@pytest.fixture(autouse=True)
def base(own_folder):
    write("configs/_base_/birds.py", BASE)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train_dataloader = dict(batch_size=2 * 4)", {"train.batch_size": 8, "loader.num_workers": 5}),
        ("_base_.train_dataloader.num_workers = 1", {"train.batch_size": 32, "loader.num_workers": 1}),
        (
            "optim_wrapper = dict(type='AmpOptimWrapper', optimizer=dict(_delete_=True, type='AdamW'))",
            {"train.precision": "fp16-mixed", "optimizer.name": "adamw", "optimizer.momentum": 0.0},
        ),
        ("custom_hooks = [dict(type='EMAHook')]", {"train.ema": True}),
    ],
)
def test_a_config_is_laid_over_its_bases(text, expected):
    check(context(write("configs/a/run.py", f"_base_ = ['../_base_/birds.py']\n{text}")).job, expected)


def test_bases_may_be_imported():
    text = "with read_base():\n    from .._base_.birds import *\ntrain_dataloader.update(dict(batch_size=3))"
    check(context(write("configs/a/run.py", text)).job, {"train.batch_size": 3, "loader.num_workers": 5})


def test_a_fix_is_python():
    ctx = context("configs/_base_/birds.py")
    assert fix(ctx, {"train.batch_size": 8}) == "train_dataloader = dict(batch_size=8)"


def test_a_detector_is_more_than_its_backbone():
    model = "model = dict(type='FasterRCNN', backbone=dict(type='ResNet', depth=50))"
    ctx = context(write("detect.py", BASE + model))
    assert (ctx.job.model.path, ctx.estimates.gpu.high) == ("resnet50", None)
    assert "only the backbone" in said(ctx.job)


def test_plain_assignments_are_read_by_convention():
    job = context(write("small.py", "init_from = 'gpt2-xl'\nbatch_size = 12\nblock_size = 2**10")).job
    check(job, {"model.path": "gpt2-xl", "train.batch_size": 12, "train.seq_len": 1024})


def test_a_script_is_no_config():
    with pytest.raises(InputError, match=r"train\.py: .*it is a script; give its launch command"):
        context(write("train.py", "batch_size = 4\nif __name__ == '__main__':\n    main()"))
