import gzip
import json
import socket

import pytest

from tests.explain.logs import GPU_FULL, died, raised, steps
from tests.support import run_preflight


def causes(log, *arguments):
    done = run_preflight("explain", "--format", "json", *arguments, input=log)
    assert (done.returncode, done.stderr) == (0, "")
    data = json.loads(done.stdout)
    assert data["schema"] == 1
    return data["causes"]


def test_json_from_standard_input():
    (cause,) = causes(raised(GPU_FULL, 3))
    assert (cause["id"], cause["certainty"], cause["rank"]) == ("gpu-oom", "certain", 3)
    assert GPU_FULL in cause["evidence"] and cause["fixes"][0]["text"]


def test_a_clean_or_empty_log_has_no_causes():
    assert causes(steps()) == causes("") == []
    assert run_preflight("explain", input=steps()).stdout == "no failure found in 5 lines\n"


def test_the_table_fits_a_screen_and_an_ascii_locale(tmp_path):
    (tmp_path / "log").write_text(raised(GPU_FULL + " é" * 200, 3))
    shown = run_preflight("explain", tmp_path / "log", env={"LC_ALL": "C"}).stdout
    assert shown.startswith("CERTAIN  gpu-oom") and shown.isascii()
    assert max(map(len, shown.splitlines())) <= 80


def test_the_log_stays_text_in_markdown():
    shown = run_preflight("explain", "--format", "markdown", input=raised("ValueError: <b> ``` @all")).stdout
    assert r"\<b\>" in shown and "````\n" in shown


def test_counters_are_added_only_on_the_machine_where_it_happened():
    (here,), (elsewhere,) = causes(died(-9, host=socket.gethostname())), causes(died(-9, host="not-this-one"))
    assert "of RAM" in " ".join(here["evidence"]) and "of RAM" not in " ".join(elsewhere["evidence"])


def test_a_cgroups_counter_and_limit_are_evidence(tmp_path):
    group = tmp_path / "sys/fs/cgroup"
    group.mkdir(parents=True)
    (group / "memory.max").write_text(f"{3 * 2**30}\n")
    (group / "memory.events").write_text("oom 2\noom_kill 2\n")
    (tmp_path / ".dockerenv").touch()
    (cause,) = causes(died(-9), "--sysroot", tmp_path)
    assert "2 OOM kills" in cause["evidence"][1] and "3 GiB" in cause["evidence"][2]
    assert any("--memory=6g" in fix["text"] for fix in cause["fixes"])


def test_a_job_adds_its_estimate_and_fixes_that_fit(tmp_path):
    job, machine = tmp_path / "job.yaml", tmp_path / "machine.yaml"
    job.write_text("launch.nproc: 6\ndataset: {cache: ram, samples: 100000, sample_bytes: 1MB}\n")
    machine.write_text("memory: {total: 384GiB}\n")
    (cause,) = causes(died(-9), "--config", job, "--machine", machine)
    assert "dataset cache" in " ".join(cause["evidence"]) and any("set" in fix for fix in cause["fixes"])
    (elsewhere,) = causes(died(-9, host="not-this-one"), "--config", job)
    assert "dataset cache" in elsewhere["evidence"][-1]


@pytest.mark.parametrize(("name", "says"), [("absent", "no such file"), (".", "folder"), ("bad.gz", "damaged")])
def test_unreadable_input(tmp_path, name, says):
    (tmp_path / "bad.gz").write_bytes(gzip.compress(b"x")[:10] + b"\xff" * 50)
    done = run_preflight("explain", tmp_path / name)
    assert (done.returncode, done.stdout) == (2, "") and says in done.stderr


def test_the_machine_adds_nothing_misleading(tmp_path):
    (tmp_path / "m.yaml").write_text("memory: {total: 16GiB, oom_kills: 0}\nshm: {size: 16GiB}\nruntime: docker")

    def explained(line):
        (tmp_path / "log").write_text(line)
        return run_preflight("explain", "log", "--machine", "m.yaml", cwd=tmp_path).stdout

    assert "no OOM kill" in explained("Killed") and "OOM kill" not in explained("MemoryError")
    assert "--shm-size=<N>g" in explained("Bus error (core dumped)")
