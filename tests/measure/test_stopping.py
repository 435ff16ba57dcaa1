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
from preflight.job.native import read_settings
from preflight.measure.session import measure
from preflight.records.request import Request
from preflight.runner.sandbox.limits import free_ram_reader
from preflight.runner.spec import RunOptions
from preflight.runner.tree import own_bytes
from tests.measure.scripts import MiB, Run, machine_with, on_linux, processes_in, python, ranks, write_script
from tests.support import SET, run_preflight

pytestmark = on_linux

CACHING = """
import time
cache = []
for count in range(100):
    cache.append(b"x" * 2**23)
    time.sleep(0.03)
exit("it was never stopped")
"""


def test_it_stops_once_the_job_cannot_fit(tmp_path):
    write_script(tmp_path, CACHING, with_torch=False)
    run = Run(tmp_path, *machine_with(tmp_path, "1GiB"), *ranks(8))

    assert (run.done.returncode, run.status("memory.host")) == (1, "fail")
    assert "stopped early" in run.done.stderr and "never stopped" not in run.done.stderr
    fixes = run.checks["memory.host"]["fixes"]
    assert "--ignore memory" in fixes[0]["text"] and not any("set" in fix for fix in fixes)
    assert run.host["low"] > 1024 * MiB and run.host["high"] is None


def measured_in_300_mib(folder, monkeypatch, body, nproc):
    def free_ram():
        return 300 * MiB - sum(own_bytes(one.pid) for one in processes_in(folder) if "train.py" in one.info["cmdline"])

    write_script(folder, body, with_torch=False)
    monkeypatch.chdir(folder)
    settings = read_settings({"launch.nproc": nproc, "launch.device": "cpu"}, SET)
    facts = engine.gather(Request(command=tuple(python()), settings=settings))
    return measure(facts, RunOptions(5, 120, free_ram=free_ram), lambda stage, figure: None)


def test_it_stops_before_the_machine_is_full(tmp_path, monkeypatch):
    result = measured_in_300_mib(tmp_path, monkeypatch, CACHING, nproc=1)

    assert 100 * MiB < result.measurement.host.setup_bytes < 500 * MiB
    assert any("nearly out of RAM" in note.text for note in result.facts.spec.notes)


def test_one_rank_is_watched_where_there_is_no_room_for_two(tmp_path, monkeypatch):
    result = measured_in_300_mib(tmp_path, monkeypatch, "import time; x = b'x' * 130 * 2**20; time.sleep(3)", nproc=4)

    assert not result.measurement.outcome.death and result.measurement.host.setup_bytes > 130 * MiB
    assert engine.context_of(result.facts).estimates.host.low < 2 * 130 * MiB  # it may be rank 0's alone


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
    run = Run(tmp_path, *machine_with(tmp_path, "1TiB"), *ranks(2))

    assert words in run.checks["job.script"]["summary"] and run.status("job.script") == "warn"
    assert "its last words" in run.done.stderr and "runpy" not in run.done.stderr
    assert run.checks["memory.host"]["status"] == "warn"
    assert run.host["expected"] > 1024 * MiB and run.host["high"] is None


def test_an_error_with_a_long_message_is_named_by_its_first_line(tmp_path):
    write_script(tmp_path, "raise RuntimeError('bad tensor' + '\\n0.5 0.5' * 20_000)", with_torch=False)

    assert Run(tmp_path).checks["job.script"]["summary"].endswith("RuntimeError: bad tensor")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("import importlib; importlib.import_module('timm' + 'x')", "No module named 'timmx'"),
        ("import argparse; getattr(argparse, 'ArgumentParser')().parse_args()", "unrecognized arguments: --lr"),
        ("exec('def broken(')", "SyntaxError"),
    ],
)
def test_a_death_that_no_stand_in_can_have_caused_fails(tmp_path, body, words):
    write_script(tmp_path, body, with_torch=False)
    run = Run(tmp_path, "-o", "kept.yaml", command=python("--lr", "1"))

    assert run.status("job.script") == "fail" and words in run.checks["job.script"]["summary"]
    later = run_preflight("--config=kept.yaml", "--select=job.script", cwd=tmp_path)
    assert later.returncode == 0 and "the script died" in later.stdout  # it may have been put right since


@pytest.mark.parametrize("report", ["print(f'apex is off: {error}')", "__import__('traceback').print_exc()"])
def test_an_optional_import_is_not_blamed_for_a_later_exit(tmp_path, report):
    body = f"try: import apex\nexcept ImportError as error: {report}\nraise SystemExit('no data here')"
    write_script(tmp_path, body, with_torch=False)
    run = Run(tmp_path)

    assert (run.status("job.script"), run.done.returncode) == ("warn", 4)


def test_an_error_that_a_job_script_gets_over_fails_nothing(tmp_path):
    (tmp_path / "go.sh").write_text(f"{sys.executable} -c 'import timmx' || true\n{sys.executable} train.py\n")
    write_script(
        tmp_path,
        "raise RuntimeError('unable to allocate shared memory(shm) for file </torch_1_2>: "
        "No space left on device (28)')",
        False,
    )
    run = Run(tmp_path, command=["bash", "go.sh"])

    assert run.status("job.script") == "warn" and "at train.py:1" in run.text("job.script")
    assert "/dev/shm" in run.text("job.script")  # the cause and the fix of `explain`


def test_the_script_finds_itself_as_under_python(tmp_path):
    body = """
        import os, pickle, sys
        os.chdir(os.path.dirname(__file__))
        def local(size: int): ...
        exit(f"{sys.argv} {pickle.loads(pickle.dumps(local)).__annotations__}")
    """
    write_script(tmp_path, body, with_torch=False)

    assert "['train.py'] {'size': <class 'int'>}" in Run(tmp_path, *ranks(2)).text("job.script")


def test_the_time_limit(tmp_path):
    write_script(tmp_path, "import time; print('waiting for rank 1'); time.sleep(999)", with_torch=False)
    run = Run(tmp_path, "--timeout=3", *ranks(2))

    assert "--timeout" in run.text("job.config") and "waiting for rank 1" in run.done.stderr
    assert run.measured("outcome.timed_out")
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
    command = [sys.executable, "-m", "preflight", "measure", "--keep-writes", "-o", "measured.yaml", "--", *python()]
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
    run = Run(tmp_path, command=["SEED=7", "bare/bin/python", "train.py", "--lr", "1"])

    assert "None __main__ ['train.py', '--lr', '1'] 7" in run.checks["job.script"]["summary"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "goes after --"),
        ("--steps=0 -- python train.py", "more than 0"),
        ("--timeout=nan -- python train.py", "more than 0"),
        ("-- torchrun missing.py", "no such script"),
        ("-- bash -c true", "started no Python script"),
        ("-- apptainer exec image.sif python train.py", "--keep-writes"),
        ("-- torchrn train.py", "no such program"),
        ("-- docker run image python train.py", "docker cannot start in the sandbox"),
        ("-o missing/measured.yaml -- python train.py", "its folder is missing"),
        ("-o train.py -- python train.py", "the job itself reads this file"),
        ("--config earlier.yaml -- python train.py", "earlier measurement"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(tmp_path, arguments, words):
    write_script(tmp_path, "open('ran', 'w')", with_torch=False)
    (tmp_path / "earlier.yaml").write_text("measured: {schema: 2}")
    done = run_preflight("measure", *arguments.split(), cwd=tmp_path)

    assert done.returncode == 2 and words in done.stderr
    assert not (tmp_path / "ran").exists()


def test_the_help_says_that_the_code_is_run():
    assert "really runs your code" in run_preflight("measure", "--help").stdout


@pytest.mark.parametrize("name", ["measured.yaml", "measured.json"])
def test_the_file_reads_back_as_the_same_job_and_holds_no_argument(tmp_path, name):
    write_script(tmp_path, "import time; time.sleep(0.2)", with_torch=False)
    (tmp_path / "job.yaml").write_text("model: {params: 1B, method: lora, lora_targets: [q], lora_dropout: 0.1}")
    command = [sys.executable, "train.py", "--batch_size=4", "--token=hunter2"]
    Run(tmp_path, "--config=job.yaml", "-o", name, command=command)
    later = run_preflight("--config=job.yaml", "--config", name, "-v", "--", *command, cwd=tmp_path)

    assert "hunter2" not in (tmp_path / name).read_text()
    assert "had not reached" in later.stdout and "only a guess" not in later.stdout
