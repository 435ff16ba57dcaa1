"""Checking with a file that `measure -o` wrote."""

from pathlib import Path

import pytest
import yaml

import preflight
from preflight.measurements.fingerprint import content_digest
from preflight.records.errors import InputError
from preflight.records.units import GiB
from tests.support import HEALTHY, overlay, text_of

KEPT = Path(__file__).parent / "stored/measured-schema-1.yaml"  # as the first release wrote it: never edit it
COMMAND = ["torchrun", "--nproc_per_node=6", "ddp.py", "objects"]
BIG = {"rank_bytes": 80 * GiB, "setup_bytes": 80 * GiB}


@pytest.fixture
def check(tmp_path, monkeypatch):
    def run(measured=None, machine=None, configs=(), **options):
        Path("measured.yaml").write_text(
            yaml.safe_dump(overlay(yaml.safe_load(KEPT.read_text()), {"measured": measured or {}}), sort_keys=False)
        )
        Path("machine.yaml").write_text(
            yaml.safe_dump(overlay(HEALTHY, {"memory": {"total": "384GiB"}} | (machine or {})))
        )
        report = preflight.run_checks(config=[*configs, "measured.yaml"], machine="machine.yaml", **options)
        return report, {verdict.id: verdict for verdict in report.checks}

    monkeypatch.chdir(tmp_path)
    return run


def test_the_first_releases_file_still_opens(check):
    report, checks = check(machine={"gpus": []})
    assert (report.job.launch.nproc, report.job.loader.num_workers) == (6, 2)
    assert report.estimates.host.expected == pytest.approx(3.15 * GiB, rel=0.03)
    assert checks["memory.host"].status == checks["job.config"].status == "pass"


def test_a_later_releases_file_is_refused(check):
    with pytest.raises(InputError, match="upgrade preflight"):
        check({"schema": 3, "something_new": 1})


def test_a_measurement_fails_a_job_and_fewer_ranks_are_offered(check):
    _, checks = check(BIG, command=COMMAND)
    assert checks["memory.host"].status == "fail"
    assert "6 ranks × 80 GiB = 480 GiB (measured)" in text_of(checks["memory.host"])
    assert any(fix.set and fix.set.get("launch.nproc") in (3, 4) for fix in checks["memory.host"].fixes)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"nproc": 8}, "launch.nproc"),
        ({"set": {"train.batch_size": 1}}, "train.batch_size"),
        ({"set": {"dataset.samples": 10}}, "dataset.samples"),
        ({"command": [*COMMAND, "--subset"]}, "arguments"),
    ],
)
def test_it_is_a_guess_once_the_job_differs(check, change, named):
    report, checks = check(BIG, **change)
    assert checks["memory.host"].status == checks["job.config"].status == "warn"
    assert named in text_of(checks["job.config"])
    assert report.measurement.changes.to_the_job


def test_the_run_corrects_a_config_until_that_is_edited(check):
    config = Path("train.yaml")
    config.write_text("batch_size: 768\nsegments: 1000\n")
    then = BIG | {"given": {"train.batch_size": 768}, "files": {"train.yaml": content_digest("train.yaml")}}
    report, checks = check(then, configs=["train.yaml"])
    assert (report.job.train.batch_size, checks["memory.host"].status) == (128, "fail")

    config.write_text("batch_size: 768\nsegments: 300\n")
    _, checks = check(then, configs=["train.yaml"])
    assert checks["memory.host"].status == "warn"
    assert "train.yaml changed" in text_of(checks["job.config"])


def test_a_guess_follows_the_queue(check):
    def queued(**settings):
        return next(term.expected for term in check(set=settings)[0].estimates.shm.terms if "queued" in term.name)

    assert queued(**{"loader.num_workers": 7}) == pytest.approx(3 * queued(), rel=0.01)


def test_a_step_on_the_cpu_counts_only_on_a_cpu(check):
    assert check({"step_bytes": 200 * GiB})[1]["memory.host"].status == "pass"
    assert check({"step_bytes": 200 * GiB}, {"gpus": []})[1]["memory.host"].status == "fail"


@pytest.mark.parametrize(("allocated", "reserved", "status"), [(40, 44, "pass"), (70, 90, "warn"), (85, 85, "fail")])
def test_torchs_peak_is_judged_against_the_gpu(check, allocated, reserved, status):
    report, checks = check({"gpu_allocated": allocated * GiB, "gpu_reserved": reserved * GiB})
    assert report.estimates.gpu.allocated == allocated * GiB < report.estimates.gpu.expected
    assert checks["memory.gpu"].status == status


def test_a_run_that_was_cut_short_never_lowers_the_formula(check):
    cache = {"dataset.cache": "ram", "dataset.samples": 100, "dataset.sample_bytes": GiB}
    assert check({"finished": False, "given": cache}, set=cache)[1]["memory.host"].status == "fail"
    assert check({"given": cache}, set=cache)[1]["memory.host"].status == "pass"
