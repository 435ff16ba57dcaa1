"""examples/train.py really trains, and examples/train.yaml really describes it."""

import json
from pathlib import Path

import pytest

import preflight
from benchmarks.host_memory.peak import can_have_private_shm, measure_peak, torchrun
from tests.support import run_preflight

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_six_ranks_pass_on_an_ordinary_machine_without_a_gpu(tmp_path):
    laptop = {"cpus": 4, "memory": {"total": "8GiB"}, "shm": {"size": "64MiB"}, "gpus": []}
    (machine := tmp_path / "laptop.json").write_text(json.dumps(laptop))
    done = run_preflight("--nproc=6", "--config", EXAMPLES / "train.yaml", "--machine", machine, "--format=json")
    report = json.loads(done.stdout)
    assert done.returncode == 0
    assert {check["id"]: check["status"] for check in report["checks"]}["memory.host"] == "pass"
    assert report["estimates"]["host"]["terms"]["dataset cache"] == 6 * 50_000 * 3 * 32 * 32


def test_its_real_peak_is_inside_the_estimate(monkeypatch):
    pytest.importorskip("torch")
    if not can_have_private_shm():
        pytest.skip("needs the right to mount a private /dev/shm")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    estimate = preflight.run_checks(EXAMPLES / "train.yaml", nproc=2, quiet=True).estimates.host
    assert estimate.low <= measure_peak(torchrun(2, EXAMPLES / "train.py", "--steps=5")).total <= estimate.high
