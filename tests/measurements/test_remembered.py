"""A kept measurement is found again, says what has changed, and never gets in the way."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from preflight import run_checks
from preflight.job import read_job
from preflight.measurements import fingerprint, paths, remember, store
from preflight.measurements.file import job_file_text
from preflight.measurements.settings import given_settings
from preflight.records.measurement import Changes, Death, Fingerprint, HostUse, Measurement, RunOutcome
from preflight.records.request import Request
from preflight.records.units import GiB
from tests.support import HEALTHY, overlay, run_preflight

COMMAND = "torchrun --nproc_per_node 6 train.py --config train.yaml"
A100 = HEALTHY["gpus"][0]["name"]
NOW = datetime.now(timezone.utc)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fingerprint, "SETTLED_SECONDS", -1)
    Path("train.py").write_text("import data\n")
    Path("data.py").write_text("LABELS = []\n")
    Path("train.yaml").write_text("batch_size: 8\nwidth: 64\n")
    Path("images").mkdir()
    Path("images/0.jpg").write_bytes(bytes(100))
    Path("tokens.bin").write_bytes(bytes(2**21))
    write_machine()


def write_machine(**changes):
    machine = overlay(HEALTHY, {"memory": {"total": "64GiB"}, "packages": {"numpy": "2.1.0"}, **changes})
    Path("machine.json").write_text(json.dumps(machine))


def measure(
    command=COMMAND,
    finished=True,
    stopped_early=False,
    death=None,
    rank_bytes=20 * GiB,
    files=(),
    read=None,
    seen=None,
    **values,
):
    """Keep what a run would have found, in the cache and as kept.yaml: six ranks that need more than 64 GiB."""
    request = Request(command=tuple(shlex.split(command)))
    spec = read_job(request)
    observed = {"launch.nproc": spec.value("launch.nproc"), "launch.device": "cuda", **(seen or {})}
    measurement = Measurement(
        outcome=RunOutcome(finished=finished, stopped_early=stopped_early, death=death),
        host=HostUse(rank_bytes=rank_bytes),
        observed_settings=observed,
        fingerprint=Fingerprint(given_settings=given_settings(spec.settings, observed), card=A100),
    )
    inputs = fingerprint.Inputs(
        modules=[os.path.abspath("data.py")],
        files=[os.path.abspath(name) for name in ("tokens.bin", "images/0.jpg", *files)],
        folders=[os.path.abspath("images"), os.getcwd()],
        own_variables={"TINY": None, "LOCAL_RANK": "0"},
        library_variables={"COLORTERM": None},
        libraries={"torch": "2.8.0+cu128", "numpy": "2.1.0", "timm": "1.0.0"},
    )
    inputs = inputs._replace(**read or {})
    measurement = fingerprint.with_inputs(measurement, fingerprint.fingerprint_before(request, spec), request, inputs)
    values = {"taken_at": NOW.isoformat(), **values}
    measurement = replace(measurement, fingerprint=replace(measurement.fingerprint, **values))
    Path("kept.yaml").write_text(job_file_text(measurement, "kept.yaml"))
    return remember(request, spec, measurement)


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
    assert report.measurement.changes == Changes()
    assert status_of(report) == "fail"


def test_the_header_says_when_and_run_refuses_the_launch():
    measure()
    done = run_preflight("run", "--machine", "machine.json", "--", *COMMAND.split(), env={"COLUMNS": "200"})
    assert done.returncode == 1
    assert f"measured {NOW:%Y-%m-%d %H:%M} UTC" in done.stderr
    fresh = run_preflight("--fresh", "--machine", "machine.json", "--nproc", 6, "--config", "train.yaml")
    assert "measured 2" not in fresh.stdout
    assert fresh.returncode == 0


def from_cache_and_file():
    return [check(), check(command=COMMAND, config="kept.yaml", fresh=True)]


@pytest.mark.parametrize("rank_bytes", [GiB, 20 * GiB])
@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda: Path("train.yaml").write_text("batch_size: 8\nwidth: 32\n"), "train.yaml"),
        (lambda: Path("train.py").write_text("import os\n"), "train.py"),
        (lambda: Path("data.py").write_text("LABELS = ()\n\n"), "data.py"),
        (lambda: Path("data.py").unlink(), "data.py"),
        (lambda: Path("tokens.bin").write_bytes(bytes(2**22)), "tokens.bin"),
        (lambda: Path("more.bin").touch(), "./*.bin"),
        (lambda: Path("images/1.jpg").touch(), "images/*"),
        (lambda: os.environ.update(TINY="1"), "$TINY"),
    ],
)
def test_after_an_edit_it_neither_passes_nor_fails_the_job(edit, named, rank_bytes, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    measure(rank_bytes=rank_bytes)
    edit()
    for report in from_cache_and_file():
        assert report.measurement.changes == Changes(edits=(named,))
        assert named in next(one.summary for one in report.checks if one.id == "job.config")
        assert status_of(report) == "warn"


def test_after_an_edit_what_it_observed_fails_nothing_through_the_formulas():
    seen = {"model.params": 70 * 10**9, "loader.num_workers": 4096, "train.precision": "fp32"}
    measure(rank_bytes=GiB, seen=seen)
    Path("data.py").write_text("LABELS = ()")
    for report in from_cache_and_file():
        assert [verdict.id for verdict in report.checks if verdict.status == "fail"] == []
        assert not any(map(report.job.is_certain, seen))


def test_after_an_edit_what_the_script_now_says_comes_first():
    measure(rank_bytes=GiB, seen={"loader.num_workers": 0})
    Path("train.py").write_text("from torch.utils.data import DataLoader\nDataLoader([], num_workers=64)\n")
    assert check().job.loader.num_workers == 64


@pytest.mark.parametrize(
    ("machine", "then", "named"),
    [
        ({"packages": {"numpy": "2.2.0"}}, {}, "numpy (2.1.0 to 2.2.0)"),
        ({"torch": {"version": "2.9.0"}}, {}, "torch (2.8.0+cu128 to 2.9.0)"),
        ({}, {"card": "NVIDIA L4"}, f"the card (NVIDIA L4 to {A100})"),
        ({}, {"taken_at": (NOW - timedelta(days=40)).isoformat()}, "the date (by 40 days)"),
    ],
)
def test_other_surroundings_only_widen_the_range(machine, then, named):
    measure()
    before = check().estimates.host
    kept_files()[0].unlink()
    measure(**then)
    write_machine(**machine)
    for report in from_cache_and_file():
        assert report.measurement.changes == Changes(surroundings=(named,))
        assert report.estimates.host.low < before.low and before.high < report.estimates.host.high
        assert status_of(report) == "fail"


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
    assert check(**options).measurement.changes.to_the_job == (named,)


def test_logs_and_variables_that_the_script_never_read_change_nothing(monkeypatch):
    measure()
    Path("slurm-7.out").touch()
    for name in ("COLORTERM", "LOCAL_RANK_OF_NOBODY", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "7")
    assert check().measurement.changes == Changes()


def test_a_job_file_holds_where_the_project_is_copied_or_missing(tmp_path, monkeypatch):
    measure()
    copy = shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-copy"), copy_function=shutil.copyfile)
    monkeypatch.chdir(copy)
    assert check(config="kept.yaml", command=COMMAND).measurement.changes == Changes()
    Path("tokens.bin").write_bytes(bytes(2**22))
    assert check(config="kept.yaml").measurement.changes.edits == ("tokens.bin",)
    for name in ("tokens.bin", "train.py", "data.py"):
        Path(name).unlink()
    assert "tokens.bin" not in check(config="kept.yaml").measurement.changes.edits


def test_a_large_dataset_costs_a_bounded_number_of_looks():
    names = [f"images/{number}.jpg" for number in range(1, 1500)]
    for name in names:
        Path(name).touch()
    measure(files=names)
    assert len(check().measurement.fingerprint.stamps) < paths.MOST_PATHS + 10


@pytest.mark.parametrize("read", [range(150), range(2)])
def test_each_file_of_a_small_dataset_counts_whether_or_not_the_few_steps_read_it(read):
    for number in range(150):
        Path(f"images/{number}.jpg").write_bytes(bytes(100))
    measure(files=[f"images/{number}.jpg" for number in read])
    for number in range(150):
        Path(f"images/{number}.jpg").write_bytes(bytes(200))
    assert len(check().measurement.changes.edits) == 150


@pytest.mark.parametrize("path", ["/var/data/a.bin", "/run/media/me/disk/a.bin", "/dev/shm/a.bin", "/usr/src/app/a.py"])
def test_data_may_lie_beside_the_systems_files(path):
    system = ["/etc/hosts", "/usr/share/zoneinfo/UTC", "/dev/null", "/data/train.lmdb/lock.mdb"]
    assert paths.users_paths([path, *system]) == {path}


def test_a_cache_beside_the_data_and_a_named_output_change_nothing():
    Path("scores.json").write_text("{}")
    command = f"{COMMAND} --data_path images --scores scores.json"
    measure(command, read={"written": [os.path.abspath(name) for name in ("images/labels.cache", "scores.json")]})
    Path("images/labels.cache").touch()
    Path("scores.json").write_text("[]")
    assert check(command=command).measurement.changes == Changes()
    Path("images/1.jpg").touch()
    assert check(command=command).measurement.changes.edits == ("images/*.jpg",)


def test_other_programs_files_in_a_shared_folder_change_nothing():
    os.mkdir("shm")
    os.chmod("shm", 0o1777)
    Path("shm/0.bin").touch()
    Path("shm/torch_1").touch()
    measure(files=["shm/0.bin"], read={"folders": [os.path.abspath("shm")]})

    os.rename("shm/torch_1", "shm/torch_2")
    assert check().measurement.changes == Changes()
    Path("shm/1.bin").touch()
    assert check().measurement.changes.edits == ("shm/*.bin",)


def test_a_job_file_notices_an_edit_from_outside_its_project(monkeypatch):
    measure()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    write_machine()
    assert check(config="../kept.yaml").measurement.changes == Changes()
    Path("../data.py").write_text("LABELS = ()")
    assert check(config="../kept.yaml").measurement.changes.edits == ("data.py",)


@pytest.mark.parametrize("name", ["DATA_PATH", "LORA_RANK", "TOKENIZER", "MAX_TOKEN_LEN", "SLURM_ARRAY_TASK_ID"])
def test_a_variable_counts_though_it_is_named_like_a_place_or_a_secret(name, monkeypatch):
    measure(read={"own_variables": {name: None}})
    monkeypatch.setenv(name, "64")
    assert check().measurement.changes.edits == (f"${name}",)


@pytest.mark.parametrize("name", ["WIDTH", "DEPTH", "ACCELERATE_MIXED_PRECISION"])
def test_a_variable_that_a_library_reads_for_the_job_counts(name, monkeypatch):
    Path("data.py").write_text("WIDTH = decouple.config('WIDTH')\n")
    Path("train.yaml").write_text("depth: ${oc.env:DEPTH,4}\n")
    measure(read={"library_variables": {name: None}})
    monkeypatch.setenv(name, "64")
    assert check().measurement.changes.edits == (f"${name}",)


@pytest.mark.parametrize(("name", "word"), [("go.sh", "${WIDTH:-8}"), ("go", "$((WIDTH * 2))")])
def test_a_variable_that_a_job_script_expands_counts(name, word, monkeypatch):
    Path(name).write_text(f"#!/bin/bash\n{COMMAND} --width {word}\n")
    measure(f"bash {name}", files=[name])
    monkeypatch.setenv("WIDTH", "8192")
    assert "$WIDTH" in check(command=f"bash {name}").measurement.changes.edits


def test_the_arguments_of_a_shell_script_count():
    Path("go.sh").write_text(f'{COMMAND} "$@"\n')
    measure("bash go.sh --big")
    assert check(command="bash go.sh --big").measurement.changes == Changes()
    assert check(command="bash go.sh --tiny").measurement.changes.edits


def test_a_touched_file_has_not_changed():
    measure()
    os.utime("data.py", (0, 0))
    assert check().measurement.changes == Changes()


def test_another_job_does_not_get_it(monkeypatch):
    measure()
    Path("other.py").write_text("")
    Path("other.yaml").write_text("batch_size: 8\n")
    assert check(command=COMMAND.replace("train.py", "other.py")).measurement is None
    assert check(config="other.yaml").measurement is None
    assert check(nproc=6).measurement is None


def test_the_best_of_several_is_used():
    measure(rank_bytes=1 * GiB)
    measure(COMMAND + " --big", rank_bytes=2 * GiB)
    measure(card="NVIDIA L4", rank_bytes=3 * GiB)
    measure(finished=False, stopped_early=True, rank_bytes=4 * GiB)
    assert check().measurement.host.rank_bytes == 1 * GiB


def test_a_run_that_ended_for_a_passing_reason_is_not_kept():
    assert not measure(finished=False)
    assert check().measurement is None


@pytest.mark.parametrize("kept", [{}, {"config": "kept.yaml"}])
def test_a_late_death_is_still_reported_from_the_cache_as_from_the_file(kept):
    measure(death=Death(error="KeyError: 'accuracy'", step=2000, is_certain=True))
    (script,) = [verdict for verdict in check(command=COMMAND, **kept).checks if verdict.id == "job.script"]
    assert (script.status, script.summary) == ("warn", "the script died after 2,000 steps: KeyError: 'accuracy'")


def test_the_steps_that_ran_outrank_a_flag_that_seems_to_give_them_but_not_our_own_option():
    command = f"{COMMAND} --max_steps 100"
    measure(command, seen={"train.steps": 40_000})
    assert check(command=command).job.train.steps == 40_000
    assert check(command=command, set={"train.steps": 7}).job.train.steps == 7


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
        lambda path: store.save(path.name.partition("-")[2], '{"measurement": {"schema": 3}}'),
        lambda path: store.save(path.name.partition("-")[2], "[]"),
        lambda path: path.unlink() or path.mkdir(),
        pytest.param(lambda path: path.chmod(0o666), marks=pytest.mark.skipif(sys.platform == "win32", reason="POSIX")),
    ],
)
def test_a_damaged_or_foreign_entry_is_passed_over(damage):
    measure()
    damage(kept_files()[0])
    assert check().measurement is None


def test_a_cache_that_cannot_be_written_is_no_error(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("train.py"))
    assert not measure()
    assert check().measurement is None


def test_no_secret_is_stored():
    measure(
        f"DB_PASSWORD=hunter2 PLAIN=hunter3 {COMMAND} --token hunter4",
        given_settings={"model.path": "s3://me:hunter5@b/m"},
    )
    assert "hunter" not in kept_files()[0].read_text()


def test_the_cache_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "MOST_IN_ALL", store.MOST_FOR_A_DIRECTORY + 2)
    for folder, count in (("a", store.MOST_FOR_A_DIRECTORY), ("b", store.MOST_IN_ALL)):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        for number in range(20):
            store.save(str(number), "{}")
        assert len(kept_files()) == count
