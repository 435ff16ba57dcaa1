"""A kept measurement is found again, says what has changed, and never gets in the way."""

import json
import os
import shlex
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from preflight import run_checks
from preflight.job import read_job
from preflight.job.measured import command_digest, digests, given_values
from preflight.records.measurement import Measurement
from preflight.records.request import Request
from preflight.records.units import GiB
from preflight.remembered import entry, remember, store
from tests.support import HEALTHY, overlay, run_preflight

COMMAND = "torchrun --nproc_per_node 6 train.py --config train.yaml"
A100 = HEALTHY["gpus"][0]["name"]
NOW = datetime.now(timezone.utc)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(entry, "SETTLED_SECONDS", -1)
    Path("train.py").write_text("import data\n")
    Path("data.py").write_text("LABELS = []\n")
    Path("train.yaml").write_text("batch_size: 8\nwidth: 64\n")
    write_machine()


def write_machine(**changes):
    machine = overlay(HEALTHY, {"memory": {"total": "64GiB"}, "packages": {"numpy": "2.1.0"}, **changes})
    Path("machine.json").write_text(json.dumps(machine))


def measure(command=COMMAND, cannot_fit=False, **values):
    """Keep what a run would have found: six ranks that need more than the machine's 64 GiB."""
    request = Request(command=tuple(shlex.split(command)))
    spec = read_job(request)
    seen = {"launch.nproc": spec.value("launch.nproc"), "launch.device": "cuda"}
    usual = {
        "finished": True,
        "rank_bytes": 20 * GiB,
        "seen": seen,
        "given": given_values(spec, seen),
        "command": command_digest(request.command),
        "files": digests(["train.py", "train.yaml"]),
        "modules": digests(["data.py"]),
        "libraries": {"torch": "2.8.0+cu128", "numpy": "2.1.0", "timm": "1.0.0"},
        "card": A100,
        "taken_at": NOW.isoformat(),
    }
    return remember(request, spec, Measurement(**(usual | values)), cannot_fit)


def check(**options):
    return run_checks(machine="machine.json", quiet=True, **(options or {"command": COMMAND}))


def status_of(report, id="memory.host"):
    return next(verdict.status for verdict in report.checks if verdict.id == id)


def kept_files():
    return list(Path(store.folder()).iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"command": COMMAND},
        {"command": "NCCL_DEBUG=INFO " + COMMAND.replace("torchrun", "python -m torch.distributed.run")},
        {"config": "train.yaml", "nproc": 6},
        {"config": "./train.yaml", "command": COMMAND},
    ],
)
def test_the_same_job_is_judged_by_its_measurement(options):
    assert measure()
    report = check(**options)
    assert report.job.spec.measurement.changes == ()
    assert status_of(report) == "fail"


def test_the_header_says_when_and_run_refuses_the_launch():
    measure()
    done = run_preflight("run", "--machine", "machine.json", "--", *COMMAND.split(), env={"COLUMNS": "200"})
    assert done.returncode == 1
    assert f"measured {NOW:%Y-%m-%d %H:%M} UTC" in done.stderr
    fresh = run_preflight("--fresh", "--machine", "machine.json", "--nproc", 6, "--config", "train.yaml")
    assert "measured 2" not in fresh.stdout
    assert fresh.returncode == 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: Path("train.yaml").write_text("batch_size: 8\nwidth: 32\n"), "train.yaml"),
        (lambda: Path("train.py").write_text("import os\n"), "train.py"),
        (lambda: Path("data.py").write_text("LABELS = ()\n\n"), "data.py"),
        (lambda: Path("data.py").unlink(), "data.py"),
        (lambda: write_machine(packages={"numpy": "2.2.0"}), "numpy (2.1.0 to 2.2.0)"),
        (lambda: write_machine(torch={"version": "2.9.0"}), "torch (2.8.0+cu128 to 2.9.0)"),
        (
            lambda: measure(card="NVIDIA L4", finished=True) and kept_oldest().unlink(),
            f"the card (NVIDIA L4 to {A100})",
        ),
        (lambda: measure(taken_at=(NOW - timedelta(days=40)).isoformat()), "the date (by 40 days)"),
    ],
)
def test_a_change_makes_it_a_guess_and_is_named(change, named):
    measure()
    os.utime(kept_files()[0], (0, 0))
    change()
    report = check()
    assert report.job.spec.measurement.changes == (named,)
    assert any(named in note.text for note in report.job.spec.notes)
    assert status_of(report) != "fail"


def kept_oldest():
    return min(kept_files(), key=os.path.getmtime)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"command": COMMAND + " --tiny"}, "the script's arguments"),
        ({"command": "TINY=1 " + COMMAND}, "$TINY"),
        ({"config": "train.yaml", "nproc": 2}, "launch.nproc"),
    ],
)
def test_another_launch_of_it_is_a_guess(options, named):
    measure()
    assert check(**options).job.spec.measurement.changes == (named,)


def test_the_arguments_of_a_shell_script_count():
    Path("go.sh").write_text(f'{COMMAND} "$@"\n')
    measure("bash go.sh --big")
    assert check(command="bash go.sh --big").job.spec.measurement.changes == ()
    assert check(command="bash go.sh --tiny").job.spec.measurement.changes


def test_a_touched_file_has_not_changed():
    measure()
    os.utime("data.py", (0, 0))
    assert check().job.spec.measurement.changes == ()


def test_another_job_does_not_get_it(monkeypatch):
    measure()
    Path("other.py").write_text("")
    Path("other.yaml").write_text("batch_size: 8\n")
    assert check(command=COMMAND.replace("train.py", "other.py")).job.spec.measurement is None
    assert check(config="other.yaml").job.spec.measurement is None
    assert check(nproc=6).job.spec.measurement is None


def test_the_best_of_several_is_used():
    measure(rank_bytes=1 * GiB)
    measure(COMMAND + " --big", rank_bytes=2 * GiB)
    measure(card="NVIDIA L4", rank_bytes=3 * GiB)
    measure(finished=False, cannot_fit=True, rank_bytes=4 * GiB)
    assert check().job.spec.measurement.rank_bytes == 1 * GiB


def test_a_run_that_ended_for_a_passing_reason_is_not_kept():
    assert not measure(finished=False)
    assert check().job.spec.measurement is None


def test_what_it_saw_of_its_surroundings_fails_no_other_launch():
    measure(rank_bytes=GiB)
    write_machine(gpus=[])
    assert check(config="train.yaml").status != "fail"


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text(""),
        lambda path: path.write_bytes(os.urandom(300)),
        lambda path: path.write_text(path.read_text().replace(str(20 * GiB), str(90 * GiB))),
        lambda path: store.save(path.name.partition("-")[2], '{"measurement": {"schema": 2}}'),
        lambda path: store.save(path.name.partition("-")[2], "[]"),
        lambda path: path.unlink() or path.mkdir(),
        pytest.param(lambda path: path.chmod(0o666), marks=pytest.mark.skipif(sys.platform == "win32", reason="POSIX")),
    ],
)
def test_a_damaged_or_foreign_entry_is_passed_over(damage):
    measure()
    damage(kept_files()[0])
    assert check().job.spec.measurement is None


def test_a_cache_that_cannot_be_written_is_no_error(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("train.py"))
    assert not measure()
    assert check().job.spec.measurement is None


def test_no_secret_is_stored():
    measure(f"DB_PASSWORD=hunter2 PLAIN=hunter3 {COMMAND} --token hunter4", given={"model.path": "s3://me:hunter5@b/m"})
    assert "hunter" not in kept_files()[0].read_text()


def test_the_cache_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "MOST_IN_ALL", store.MOST_FOR_A_DIRECTORY + 2)
    for folder, count in (("a", store.MOST_FOR_A_DIRECTORY), ("b", store.MOST_IN_ALL)):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        for number in range(20):
            store.save(str(number), "{}")
        assert len(kept_files()) == count
