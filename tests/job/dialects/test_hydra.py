import os

import pytest

from preflight.fixes.writing import spell
from preflight.inputs.documents import load_document
from preflight.job.dialects.toolkit.arguments import overrides_of
from preflight.job.dialects.toolkit.composition import compose
from preflight.job.dialects.toolkit.tree import Tree, entries_of, laid_over
from preflight.records.errors import InputError
from tests.job.dialects.support import check, context, said, shown, write

TREE = {
    "train": """
defaults:
  - _self_
  - data: small
  - data@spare: small
  - trainer: base
  - extra: [one, two]
  - shared/common
  - experiment: null
  - optional local: default
seed: 1
data: {batch_size: 1, name: top}
""",
    "data/small": "defaults: [{loader: calm}]\nbatch_size: 8\nname: ???",
    "data/large": "defaults: [_self_, small]\nbatch_size: 64\nseq_len: 512",
    "data/loader/calm": "num_workers: 2",
    "data/loader/busy": "num_workers: 12",
    "trainer/base": "_target_: lightning.pytorch.Trainer\ndevices: 1\naccumulate_grad_batches: ${seed}",
    "trainer/ddp": "defaults: [base]\ndevices: 4\nstrategy: ddp",
    "extra/one": "a: 1\nb: 1",
    "extra/two": "# @package elsewhere.deep\nb: 2",
    "shared/common": "defaults: [/extra/one@_here_, {/data/loader@_global_.moved: busy}]\nc: 3",
    "experiment/big": "# @package _global_\ndefaults: [{override /data: large}, {override /trainer: ddp}]\nseed: 5",
    "debug/quick": "# @package _global_\ndata: {batch_size: 2}",
}


@pytest.fixture(autouse=True)
def tree(own_folder):
    for name, text in TREE.items():
        write(f"conf/{name}.yaml", text)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["trainer=ddp", "data.batch_size=3"],
        ["data=large", "data/loader=busy"],
        ["experiment=big"],
        ["experiment=big", "trainer=base", "+debug=quick"],
        ["data@spare=large", "extra=[two]", "+new.key=1"],
    ],
    ids=" ".join,
)
def test_composition_agrees_with_hydra(overrides):
    hydra = pytest.importorskip("hydra")
    from omegaconf import OmegaConf

    with hydra.initialize_config_dir(os.path.abspath("conf"), version_base="1.3"):
        theirs = entries_of(OmegaConf.to_container(hydra.compose("train", overrides)), "")
    written = entries_of(load_document("conf/train.yaml").data, "conf/train.yaml")
    ours = compose(Tree(laid_over(written, overrides_of(overrides)), "conf/train.yaml", "yaml"))
    assert {name: entry.value for name, entry in ours.entries.items()} == {n: e.value for n, e in theirs.items()}
    assert ours.notes == []


def test_values_know_their_file_and_fixes_are_overrides():
    ctx = context("conf/train.yaml", overrides=["trainer=ddp"])
    assert shown(ctx.job.settings["launch.nproc"]) == (4, "stated", "conf/trainer/ddp.yaml: trainer.devices")
    changes = {"train.batch_size": 4, "train.precision": "bf16-mixed"}
    assert spell(changes, ctx.job, ctx.what_if(changes).job) == "data.batch_size=4\n++trainer.precision=bf16-mixed"


def test_an_experiment_is_laid_over_its_primary_config():
    check(context("conf/experiment/big.yaml").job, {"launch.nproc": 4, "train.grad_accum": 5, "train.seq_len": 512})


def test_a_file_of_the_trainer_group_is_read_alone():
    check(context("conf/trainer/ddp.yaml").job, {"launch.nproc": 4, "train.strategy": "ddp"})


def test_a_missing_option_warns_and_puts_the_defaults_in_doubt():
    job = context("conf/train.yaml", overrides=["data=lrage"]).job
    assert "'data/lrage' is no file" in said(job)
    assert job.notes[0].fix
    assert not job.is_certain("train.precision")


def test_a_cycle_is_refused():
    write("conf/trainer/base.yaml", "defaults: [ddp]")
    with pytest.raises(InputError, match="includes itself"):
        context("conf/train.yaml")


def test_an_exponential_tree_is_refused():
    for level in range(25):
        write(f"wide/{level}.yaml", f"defaults: [{level + 1}, {level + 1}]")
    with pytest.raises(InputError, match="more than 200 files"):
        context("wide/0.yaml")
