"""How a measurement ends. These scripts do without torch, which makes them quick."""

import glob
import os
import signal
import subprocess
import sys
import time
import uuid

import pytest

from preflight import engine
from preflight.measure import measure
from preflight.measure.guard import free_ram_reader
from preflight.measure.supervisor import Limits
from preflight.measure.tree import own_bytes
from preflight.records.request import Request
from tests.measure.scripts import MiB, Run, machine_with, on_linux, processes_in, torchrun, write_script
from tests.support import run_preflight

pytestmark = on_linux

CACHING = """
import os, time
open("pid", "w").write(str(os.getpid()))
def load():
    cache = []
    for count in range(100):
        cache.append(b"x" * 2**23)
        time.sleep(0.03)
    open("loaded", "w")
"""


def test_it_stops_once_the_job_cannot_fit(tmp_path):
    write_script(tmp_path, CACHING + "load()", with_torch=False)
    run = Run(tmp_path, *machine_with(tmp_path, "1GiB"), command=torchrun(8))

    assert (run.done.returncode, run.checks["memory.host"]["status"]) == (1, "fail")
    assert "stopped early" in run.done.stderr
    fixes = run.checks["memory.host"]["fixes"]
    assert "--ignore memory" in fixes[0]["text"] and not any("set" in fix for fix in fixes)
    assert run.host["low"] > 1024 * MiB and run.host["high"] is None
    assert not (tmp_path / "loaded").exists()


def test_what_only_rank_0_loads_fails_nothing(tmp_path):
    body = (
        "import os, time\nif os.environ['RANK'] == '0':\n    time.sleep(0.5)\n    x = b'x' * 2**28\n    time.sleep(1)"
    )
    write_script(tmp_path, body, with_torch=False)
    run = Run(tmp_path, *machine_with(tmp_path, "1GiB"), command=torchrun(8))

    assert run.checks["memory.host"]["status"] == "warn"
    assert run.value("measured.first_rank_setup_bytes") == pytest.approx(256 * MiB, rel=0.05)
    assert "without an optimizer step" in run.checks["job.config"]["summary"]


def test_a_load_that_keeps_the_gil_is_given_to_its_branch(tmp_path):
    (tmp_path / "labels.json").write_text("[" + "[]," * 1_000_000 + "0]")
    body = """
        import json, os, time
        if os.environ['RANK'] == '0':
            labels = json.load(open('labels.json'))
            time.sleep(0.5)
    """
    write_script(tmp_path, body, with_torch=False)
    run = Run(tmp_path, command=torchrun(8))

    assert run.value("measured.setup_bytes") < 30 * MiB < run.value("measured.first_rank_setup_bytes")


def test_it_stops_before_the_machine_is_full(tmp_path, monkeypatch):
    def free_ram():  # on a machine with 300 MiB to spare
        pid = (tmp_path / "pid").read_text() if (tmp_path / "pid").exists() else ""
        return 300 * MiB - (own_bytes(int(pid)) if pid else 0)

    write_script(tmp_path, CACHING + "load()", with_torch=False)
    monkeypatch.chdir(tmp_path)
    facts = engine.gather(Request(command=tuple(torchrun(1))))
    measurement = measure(facts, Limits(5, 120, free_ram), lambda stage, figure: None)

    assert 100 * MiB < measurement.values.setup_bytes < 400 * MiB
    assert not (tmp_path / "loaded").exists()
    assert any("nearly out of RAM" in note.text for note in measurement.facts.spec.notes)


def test_the_guard_reads_this_machine():
    assert 0 < free_ram_reader()() <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("death", "words"),
    [
        ("open('labels.json')", "FileNotFoundError"),
        ("os.abort()", "SIGABRT"),
        ("exit('no such flag')", "no such flag"),
        ("exit(3)", "exit code 3"),
    ],
)
def test_a_script_that_dies_gives_its_error_and_a_lower_bound(tmp_path, death, words):
    body = f"import os, time\ncache = b'x' * 2**29\nprint('its last words')\ntime.sleep(1)\n{death}"
    write_script(tmp_path, body, with_torch=False)
    run = Run(tmp_path, *machine_with(tmp_path, "1TiB"), command=torchrun(2))

    assert words in run.checks["job.config"]["summary"]
    assert "its last words" in run.done.stderr and "runpy" not in run.done.stderr
    assert run.checks["memory.host"]["status"] == "warn"
    assert run.host["expected"] > 1024 * MiB and run.host["high"] is None


def test_the_script_finds_itself_as_under_python(tmp_path):
    body = """
        import os, pickle, sys
        os.chdir(os.path.dirname(__file__))
        def local(size: int): ...
        exit(f"{sys.argv} {pickle.loads(pickle.dumps(local)).__annotations__}")
    """
    write_script(tmp_path, body, with_torch=False)

    assert "['train.py'] {'size': <class 'int'>}" in Run(tmp_path, command=torchrun(2)).text("job.config")


def test_the_time_limit(tmp_path):
    write_script(tmp_path, "import time; print('waiting for rank 1'); time.sleep(999)", with_torch=False)
    run = Run(tmp_path, "--timeout=3", command=torchrun(2))

    assert "--timeout" in run.text("job.config") and "waiting for rank 1" in run.done.stderr
    assert not processes_in(tmp_path)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_behind(tmp_path, ending):
    name = f"preflight-test-{uuid.uuid4().hex}"
    body = f"""
        import os, subprocess, sys, time
        from multiprocessing import shared_memory
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"], start_new_session=True)
        segment = shared_memory.SharedMemory("{name}-segment", create=True, size=4096)
        os.mkdir("/dev/shm/{name}-folder")
        for file in ("folder/inside", "file", "older"):
            with open("/dev/shm/{name}-" + file, "a") as opened:
                opened.write("data")
        open("ready", "w")
        time.sleep(999)
    """
    write_script(tmp_path, body, with_torch=False)
    older, others = f"/dev/shm/{name}-older", f"/dev/shm/{name}-others"
    open(older, "x").close()
    command = [sys.executable, "-m", "preflight", "measure", "-o", "measured.yaml", "--", *torchrun(2)]
    heeding = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  a background job inherits SIG_IGN
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=heeding) as process:
        try:
            while not (tmp_path / "ready").exists() and process.poll() is None:
                time.sleep(0.05)
            open(others, "x").close()
            process.send_signal(ending)
            assert "Traceback" not in process.communicate(timeout=120)[1]
            assert process.returncode == 128 + ending
            assert sorted(glob.glob(f"/dev/shm/{name}*")) == [older, others]
        finally:
            process.kill()
            os.unlink(older)
            os.unlink(others)
    assert not processes_in(tmp_path)
    assert not (tmp_path / "measured.yaml").exists()


def test_the_target_needs_no_preflight_and_sees_its_own_command(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    body = """
        import importlib.util, os, sys
        exit(f"{importlib.util.find_spec('preflight')} {__name__} {sys.argv} {os.environ['SEED']}")
    """
    write_script(tmp_path, body, with_torch=False)
    legacy = ["env", "SEED=7", "bare/bin/python", "-m", "torch.distributed.launch", "--nproc_per_node=2"]
    run = Run(tmp_path, command=[*legacy, "train.py", "--lr", "1"])

    assert "None __main__ ['train.py', '--local-rank=0', '--lr', '1'] 7" in run.checks["job.config"]["summary"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "goes after --"),
        ("--steps=0 -- python train.py", "more than 0"),
        ("--timeout=nan -- python train.py", "more than 0"),
        ("-- torchrun missing.py", "no such script"),
        ("-- bash -c true", "names no Python script"),
        ("-o missing/measured.yaml -- python train.py", "its folder is missing"),
        ("-o train.py -- python train.py", "the job itself reads this file"),
        ("--set measured.rank_bytes=1 -- python train.py", "earlier measurement"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(tmp_path, arguments, words):
    write_script(tmp_path, "open('ran', 'w')", with_torch=False)
    done = run_preflight("measure", *arguments.split(), cwd=tmp_path)

    assert done.returncode == 2 and words in done.stderr
    assert not (tmp_path / "ran").exists()


def test_the_help_says_that_the_code_is_run():
    assert "really runs your code, side effects included" in run_preflight("measure", "--help").stdout


@pytest.mark.parametrize("name", ["measured.yaml", "measured.json"])
def test_the_file_reads_back_as_the_same_job_and_holds_no_argument(tmp_path, name):
    write_script(tmp_path, "import time; time.sleep(0.2)", with_torch=False)
    (tmp_path / "job.yaml").write_text("model: {params: 1B, method: lora, lora_targets: [q], lora_dropout: 0.1}")
    command = [sys.executable, "train.py", "--batch_size=4", "--token=hunter2"]
    Run(tmp_path, "--config=job.yaml", "-o", name, command=command)
    later = run_preflight("--config=job.yaml", "--config", name, "-v", "--", *command, cwd=tmp_path)

    assert "hunter2" not in (tmp_path / name).read_text()
    assert "lower bound" in later.stdout and "only a guess" not in later.stdout
