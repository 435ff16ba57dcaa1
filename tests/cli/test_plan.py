import json
import sys

import pytest

import preflight
from tests.support import run_preflight

JOB = {"model.path": "meta-llama/Llama-3.1-8B", "train.precision": "bf16-mixed", "train.seq_len": 2048}


def planned(job, *more):
    flags = [word for key, value in job.items() for word in ("--set", f"{key}={value}")]
    done = run_preflight("plan", *flags, *more, env={"COLUMNS": "80"})
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def options():
    job = JOB | {"train.batch_size": 4, "launch.nproc": 8}
    return json.loads(planned(job, "--format", "json"))["options"]


def test_every_option_passes_on_its_cards_up_to_its_batch(options):
    assert {"H100", "A100-80GB", "L40S"} <= {option["gpu"] for option in options}
    for option in options:
        for batch in (option["set"]["train.batch_size"], option["batch_size"]):
            job = JOB | option["set"] | {"train.batch_size": batch}
            report = preflight.run_checks(set=job, gpu=f"{option['gpu']}:{option['count']}", quiet=True)
            assert {one.id for one in report.checks if one.problems} <= {"dist.nccl"}, option


def test_the_global_batch_stays_where_the_cards_divide_it(options):
    for option in (option for option in options if option["count"] <= 32):
        assert option["count"] * option["set"]["train.batch_size"] * option["set"]["train.grad_accum"] == 32


def test_a_larger_card_never_needs_more_and_one_without_bf16_is_ruled_out(options):
    counts = {option["gpu"]: option["count"] for option in options}
    assert counts["H200"] <= counts["H100"] <= counts["L40S"]
    assert "T4" not in counts


def test_the_table_fits_80_columns_and_one_card_can_be_asked_for():
    table = planned(JOB, "--gpu", "h100")
    assert max(map(len, table.splitlines())) <= 80
    assert "H100" in table and "H200" not in table


def test_a_job_that_cannot_be_sized_is_told_how_to_get_a_plan():
    assert "preflight measure -- python train.py" in planned({}, "--", "python", "train.py")


def test_a_card_is_ruled_out_only_by_what_no_setting_cures():
    text = planned(JOB | {"model.path": "gpt2", "train.seq_len": 512, "train.batch_size": 1, "launch.nproc": 2})
    assert "× 4090" in text
    assert "T4 (the card is too old for bf16)" in text


def test_prices_give_costs_and_the_order():
    job = JOB | {"train.batch_size": 4, "launch.nproc": 8, "train.steps": 1000}
    first, second, third, *_ = json.loads(planned(job, "--format=json", "--price", "h100=2", "--price", "H20=$900"))[
        "options"
    ]
    assert (first["gpu"], second["gpu"], third["cost"]) == ("H100", "H20", None)
    assert first["cost"] == pytest.approx(2 * first["count"] * first["seconds"] / 3600)
    report = preflight.run_checks(set=job | first["set"], gpu=f"H100:{first['count']}", quiet=True)
    assert first["seconds"] == report.time.total.expected


@pytest.mark.parametrize(
    ("price", "cure"), [("H10O=2", "nearest are H100"), ("H100", "H100=2.50"), ("H100=-1", "2.50")]
)
def test_a_wrong_price_is_refused_with_its_cure(price, cure):
    done = run_preflight("plan", "--set", "model.path=gpt2", "--price", price)
    assert done.returncode == 2 and cure in done.stderr


def test_zero3_brings_its_way_of_loading_and_the_lines_are_the_user_s_own():
    flags = "--model_name_or_path meta-llama/Llama-3.1-70B --dtype bfloat16 --max_length 4096 --max_steps 100"
    command = f"trl sft --num_processes 8 --per_device_train_batch_size 4 --dataset_name d {flags}"
    (option,) = json.loads(planned({}, "--format=json", "--gpu", "H100", "--", *command.split()))["options"]
    assert option["set"]["train.strategy"] == "zero3"
    assert option["memory"] < 250 * preflight.GiB < option["disk"]
    for line in ("#SBATCH --gpus-per-node=8", "#SBATCH --mem=", "#SBATCH --time=", "--per_device_train_batch_size 1"):
        assert line in option["paste"]


def test_a_job_script_gets_lines_in_its_own_spelling(tmp_path):
    script = tmp_path / "job.sh"
    script.write_text("#!/bin/sh\n#SBATCH --gres=gpu:1 -t 10\ntorchrun --nproc_per_node 1 train.py\n")
    job = JOB | {"train.batch_size": 8, "train.steps": 1000}
    table = planned(job, "--config", str(script), "--gpu", "H100:4")
    for line in ("4 × H100", "#SBATCH --gres=gpu:4", "#SBATCH -t 0", "--nproc_per_node 4"):
        assert line in table


def test_a_measurement_is_exact_on_its_own_card_and_wider_on_others(tmp_path):
    peak = {"phase": "backward", "batch_size": 8, "models": [{"size": "4GiB"}], "activations": "66GiB"}
    kernels = {"phase": "forward", "kind": "product", "arithmetic": "16-bit", "operations": 10**15, "traffic": 10**9}
    measured = {
        "schema": 2,
        "outcome": {"finished": True, "steps": 5},
        "gpu": {"allocated": "70GiB", "reserved": "70GiB", "virtual": True, "peaks": [peak]},
        "time": {"step": {"kernels": [kernels]}},
        "observed_settings": {"train.batch_size": 8, "train.grad_accum": 2, "launch.nproc": 1, "train.steps": 100},
        "fingerprint": {"card": "NVIDIA H100 80GB HBM3"},
    }
    (tmp_path / "job.json").write_text(json.dumps({"measured": measured}))
    options = json.loads(planned({}, "--format=json", "--config", str(tmp_path / "job.json")))["options"]
    own, other = (next(one for one in options if one["gpu"] == name) for name in ("H100", "A100-80GB"))
    assert (own["set"]["train.batch_size"], other["set"]["train.batch_size"]) == (8, 4)
    measured["observed_settings"]["train.batch_size"] = peak["batch_size"] = 1
    measured["fingerprint"]["card"] = "NVIDIA A100-SXM4-80GB"
    (tmp_path / "job.json").write_text(json.dumps({"measured": measured}))
    assert "1 × A100-80GB" in planned({}, "--config", str(tmp_path / "job.json"))
    del measured["observed_settings"]["train.batch_size"], peak["batch_size"]
    (tmp_path / "job.json").write_text(json.dumps({"measured": measured}))
    assert "1 × A100-80GB" in planned({}, "--config", str(tmp_path / "job.json"))
    assert 2 * own["seconds"] < other["seconds"] < 4 * own["seconds"]


def measured_file(folder, gibibytes, **observed):
    size = f"{gibibytes}GiB"
    measured = {
        "schema": 2,
        "outcome": {"finished": True, "steps": 5},
        "gpu": {"allocated": size, "reserved": size, "virtual": True, "peaks": [{"phase": "backward", "other": size}]},
        "observed_settings": {"launch.nproc": 1, **observed},
        "fingerprint": {"card": "NVIDIA GeForce RTX 4090"},
    }
    (folder / "job.json").write_text(json.dumps({"measured": measured}))
    return str(folder / "job.json")


@pytest.mark.parametrize(("gibibytes", "verdict"), [(11.7, "likely to hold"), (14.5, "too small")])
def test_a_card_that_only_the_margin_rules_out_is_not_called_too_small(tmp_path, gibibytes, verdict):
    notes = json.loads(planned({}, "--format=json", "--config", measured_file(tmp_path, gibibytes)))["notes"]
    (note,) = [note for note in notes if "T4" in note]
    assert note.startswith(verdict)


def test_a_job_on_the_cpu_is_not_told_to_measure_again():
    text = planned({"launch.device": "cpu", "model.path": "resnet50"})
    assert "runs on the CPU" in text and "measure" not in text


CLASSIFIER = """
import argparse, torch, torchvision
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=512)
args = parser.parse_args()
model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(data, batch_size=args.batch_size)
"""


@pytest.mark.parametrize(
    ("launcher", "gpu", "count", "batch", "change"),
    [
        (sys.executable, "T4", 1, 128, "a smaller global batch"),
        (sys.executable, "T4:8", 8, 96, "a launch with torchrun and DDP"),
        ("torchrun --nproc_per_node 2", "T4", 16, 64, "batch 64 × 1 step"),
    ],
)
def test_a_script_that_cannot_accumulate_is_not_planned_as_if_it_could(tmp_path, launcher, gpu, count, batch, change):
    (tmp_path / "train.py").write_text(CLASSIFIER)
    command = [*launcher.split(), str(tmp_path / "train.py")]
    text = planned({"model.input_shape": "[3, 224, 224]"}, "--format=json", "--gpu", gpu, "--", *command)
    (option,) = json.loads(text)["options"]
    assert option["count"] == count and change in option["changes"]
    assert "train.grad_accum" not in option["set"]
    assert f"--batch-size {batch}" in option["paste"]


def test_the_last_column_stands_beside_the_others():
    assert "time  GPU-hours\n" in planned(JOB, "--gpu", "H100")
