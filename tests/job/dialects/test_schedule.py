"""A run's length and its saves, and the checkpoints that pile up from them."""

import pytest

from tests.job.dialects.support import check, fix, job_of, launched, write
from tests.support import verdicts

SFT = "trl sft --model_name_or_path Qwen/Qwen2.5-3B --dataset_name d --output_dir /data/run"
DISK = {"disks": [{"path": "/data", "free": "150GiB"}]}


@pytest.mark.parametrize(
    ("flags", "steps", "every", "per_epoch"),
    [
        ("--max_steps 3000 --save_steps 200", 3000, 200, None),
        ("--max_steps 3000", 3000, 500, None),
        ("--max_steps 3000 --save_steps 0.25", 3000, 750, None),
        ("--max_steps -1 --num_train_epochs 2 --save_steps 0.25", None, None, 2),
        ("--save_strategy epoch --save_steps 200", None, None, 1),
        ("--max_steps 3000 --save_strategy no", 3000, None, None),
    ],
)
def test_the_trainers_schedule(flags, steps, every, per_epoch):
    job = launched(f"{SFT} {flags}").job
    check(job, {"train.steps": steps, "train.save_every": every, "train.saves_per_epoch": per_epoch})
    assert not job.notes


def test_a_length_that_only_the_run_knows_leaves_the_rest_certain():
    job = job_of("axolotl", {"max_steps": "${UNSET_STEPS}"})
    assert job.train.steps is None and job.train.epochs is None and not job.notes


def test_axolotl_saves_each_epoch():
    check(job_of("axolotl"), {"train.save_every": None, "train.saves_per_epoch": 1})


def test_steps_follow_from_epochs_and_a_file():
    write("data.jsonl", '{"text": "a sample"}\n' * 1000)
    line = "torchrun --nproc_per_node 2 train.py --train_file data.jsonl --per_device_train_batch_size 4"
    job = launched(f"{line} --gradient_accumulation_steps 5 --num_train_epochs 2").job
    assert job.train.steps == 50 and not job.is_certain("train.steps")
    assert launched(f"{line} --num_train_epochs 2 --packing true").job.train.steps is None


@pytest.mark.parametrize(
    ("flags", "status", "count"),
    [
        ("--max_steps 3000 --save_steps 200", "warn", "15 checkpoints"),
        ("--max_steps 3000 --save_steps 200 --save_total_limit 1", "pass", "2 checkpoints"),
        ("--max_steps 400 --save_steps 200 --save_total_limit 20", "pass", "2 checkpoints"),
        ("--max_steps 2000 --save_steps 200 --save_only_model true", "pass", "10 checkpoints"),
        ("--num_train_epochs 10 --save_strategy epoch", "warn", "10 checkpoints"),
        ("--max_steps 3000 --save_strategy no", "pass", "1 checkpoint "),
    ],
)
def test_the_checkpoints_that_a_run_keeps(flags, status, count):
    verdict = verdicts(launched(f"{SFT} {flags}").job, DISK)["system.disk"]
    assert verdict.status == status and verdict.summary.startswith(count)


def test_both_cures_are_in_the_users_words_and_fit():
    line = f"{SFT} --max_steps 3000 --save_steps 200"
    ctx = launched(line, DISK)
    pasted = [fix(ctx, cure.set) for cure in verdicts(ctx.job, DISK)["system.disk"].fixes[:2]]
    assert pasted == ["--save_total_limit 3", "--save_steps 750"]
    for flags in pasted:
        assert verdicts(launched(f"{line} {flags}").job, DISK)["system.disk"].status == "pass"
