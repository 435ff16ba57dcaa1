"""Files and paths as people really have them."""

import pytest

from preflight import GiB
from tests.job.dialects.support import check, context, fix, job_of, launched, write

NERF = """expname = lego run  # a comment
; another
[training]
batch_size = 1024
no_batching
lrate: 5e-4
skips = [4, 8]
"""


@pytest.mark.parametrize(
    "text", [NERF, "--batch_size 1024\n--no_batching\n", "\ufeffbatch_size=1024\r\nbase=./a b\r\n"]
)
def test_configargparses_files(text):
    ctx = launched(f"python run.py --config {write('lego.txt', text)}")
    assert ctx.job.train.batch_size == 1024 and not [note for note in ctx.job.notes if "lego" in note.text]
    assert fix(ctx, {"train.batch_size": 512}).endswith("batch_size = 512")


@pytest.mark.parametrize(("name", "is_blamed"), [("run.gin", False), ("run.toml", True)])
def test_only_a_standard_format_is_called_wrong(name, is_blamed):
    job = launched(f"python run.py --config {write(name, 'sizes = (' + chr(10) + ')')}").job
    assert ("correct the file" in [note.fix for note in job.notes]) == is_blamed


def test_a_table_of_class_names_is_one_key():
    names = {str(number): f"class {number}" for number in range(21_841)}
    check(context(write("c.yaml", {"batch_size": 4, "data": {"names": names}})).job, {"train.batch_size": 4})


@pytest.mark.parametrize(
    "line",
    [
        "trl sft --model_name_or_path gpt2 --dataset_name {}",
        "swift sft --model gpt2 --dataset {}#500",
        "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=gpt2 data.train_files={}",
        "deepspeed --module openrlhf.cli.train_sft --pretrain gpt2 --dataset {}",
    ],
)
def test_a_missing_dataset_is_a_finding_and_a_name_is_none(line):
    def notes(data):
        return [note for note in launched(line.format(data)).sizes.notes if note.key == "dataset.path"]

    (note,) = notes("./data/nope")
    assert "./data/nope does not exist" in note.text and not note.is_undecided
    assert not notes("tatsu-lab/alpaca")


def test_the_missing_one_of_several_datasets():
    here = [{"path": write("a.jsonl", "{}\n")}, {"path": "org/name"}]
    assert job_of("axolotl", {"datasets": here}).dataset.path is None
    assert job_of("axolotl", {"datasets": [*here, {"path": "b.jsonl"}]}).dataset.path == "b.jsonl"


def test_doubt_about_frozen_parts_does_not_lower_what_is_loaded():
    size = 10 * GiB
    header = f'{{"w": {{"dtype": "F32", "shape": [{size // 4}], "data_offsets": [0, {size}]}}}}'.encode()
    with open("model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)
    parts = {"unet_config": {"target": "a.UNet"}, "first_stage_config": {"target": "a.Encoder"}}
    model = {"target": "lvdm.Model", "pretrained_checkpoint": "model.safetensors", "params": parts}
    ctx = context(
        write("c.yaml", {"model": model, "data": {"target": "a.Data"}, "lightning": {"trainer": {}}}), nproc=8
    )
    assert ctx.job.unmodelled and ctx.estimates.host.low > 8 * size
