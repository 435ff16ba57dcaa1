"""system.hub, and the room for downloads."""

import json

import pytest

from tests.stubs.binaries import write
from tests.support import run_preflight, text_of, verdicts

GATED, OPEN = "meta-llama/Llama-3.1-8B", "Qwen/Qwen2.5-7B"
TOKEN = "hf_" + "x" * 34


def hub_check(tmp_path, model, **variables):
    environment = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": "", "HF_TOKEN": "", "HF_HUB_OFFLINE": "0"} | variables
    arguments = ("--format", "json", "--select", "system.hub", "--set", f"model.path={model}")
    printed = run_preflight(*arguments, env=environment).stdout
    assert TOKEN not in printed
    return next(one for one in json.loads(printed)["checks"] if one["id"] == "system.hub")


def test_a_gated_model_needs_a_token_or_the_cache(tmp_path):
    snapshot = tmp_path / "hub/models--meta-llama--Llama-3.1-8B/snapshots/abc"
    write(snapshot / "tokenizer.json")
    assert "no token" in hub_check(tmp_path, GATED)["summary"]
    assert hub_check(tmp_path, GATED, HF_TOKEN=TOKEN)["status"] == "skip"
    write(tmp_path / "token", TOKEN)
    assert "offline" in hub_check(tmp_path, GATED, HF_HUB_OFFLINE="1")["summary"]
    write(snapshot / "model.safetensors")
    assert hub_check(tmp_path, GATED, HF_HUB_OFFLINE="1")["status"] == "pass"


def test_a_token_that_the_job_sets_counts_and_is_never_shown(tmp_path):
    write(tmp_path / "train.py")
    launch = ("--set", f"model.path={GATED}", "--", f"HF_TOKEN={TOKEN}", "python", "train.py")
    printed = run_preflight(
        "--format", "json", *launch, env={"HF_HOME": str(tmp_path), "HF_TOKEN": ""}, cwd=tmp_path
    ).stdout
    assert TOKEN not in printed and json.loads(printed)["machine"]["hub"]["has_token"]


@pytest.mark.parametrize(
    ("model", "status"),
    [
        (GATED, "warn"),
        ("google/gemma-2-2b-it", "warn"),
        ("unsloth/Llama-3.1-8B", "skip"),
        ("google/flan-t5-xl", "skip"),
    ],
)
def test_only_the_owners_repository_is_gated(model, status):
    machine = {"hub": {"has_token": False, "absent": [model]}}
    assert verdicts({"model.path": model}, machine)["system.hub"].status == status
    assert verdicts({"model.path": model}, {})["system.hub"].status == "skip"


SMALL_ROOT = {"disks": [{"path": "/", "free": "10GiB"}, {"path": "/scratch", "free": "2TiB"}]}
JOB = {"model.path": OPEN, "train.output_dir": "/scratch/run"}


@pytest.mark.parametrize(
    ("job", "machine", "words"),
    [
        (JOB, SMALL_ROOT, "export HF_HOME=/scratch/huggingface"),
        (JOB, SMALL_ROOT | {"hub": {"cache": "/root/.cache/hub", "absent": [OPEN]}}, "14.2 GiB to download"),
        (JOB, {"disks": [{"path": "C:\\", "free": "10GiB"}]}, "to download"),
        (JOB | {"model.path": "gpt2", "models.teacher": OPEN}, SMALL_ROOT, OPEN),
        (JOB | {"launch.env": {"HF_HOME": "/scratch/hf"}}, SMALL_ROOT, None),
        (JOB | {"launch.env": {"HF_HOME": "$SCRATCH/hf"}}, SMALL_ROOT, None),
        (JOB | {"train.framework": "torchtune"}, SMALL_ROOT, None),
        (JOB, SMALL_ROOT | {"hub": {"present": [OPEN]}}, None),
        (JOB, {"disks": [*SMALL_ROOT["disks"], {"path": "/home", "free": "1TiB"}]}, None),
    ],
)
def test_room_for_downloads(job, machine, words):
    verdict = verdicts(job, machine)["system.disk"]
    assert [finding.subject for finding in verdict.problems] == (["cache"] if words else [])
    assert (words or "") in text_of(verdict)
