"""`preflight run`, as a real process."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support import HEALTHY, run_preflight

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs exec and a shell")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The words up to `--`, for a check that passes."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "machine.json").write_text(json.dumps(HEALTHY))
    return ["run", "--machine=machine.json"]


def start(*words, **options):
    return subprocess.Popen([sys.executable, "-m", "preflight", *words], stderr=subprocess.DEVNULL, **options)


def test_the_command_has_stdin_stdout_and_the_exit_code(run):
    done = run_preflight(*run, "--", "A=b c", "sh", "-c", 'cat; echo "$A" "$1"; exit 42', "sh", "--", input="in\n")
    assert (done.stdout, done.returncode) == ("in\nb c --\n", 42)
    assert "memory.host" in done.stderr


def test_probing_this_machine_leaves_stdin_and_no_child(tmp_path):
    script = "import os, sys, psutil; print(sys.stdin.read(), psutil.Process().children())"
    done = run_preflight("run", "--set=launch.device=cpu", "--", sys.executable, "-c", script, input="in", cwd=tmp_path)
    assert done.stdout == "in []\n"


def test_it_becomes_the_command_and_takes_its_signals(run):
    with start(*run, "--", "sh", "-c", "echo $$; exec sleep 300", stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.terminate()
        assert (pid, process.wait(60)) == (process.pid, -signal.SIGTERM)


def test_a_closed_pipe_ends_the_command_as_it_would_without_us(run):
    with start(*run, "--", "yes", stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(60) == -signal.SIGPIPE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}])
def test_the_command_finds_what_it_would_without_us(run, locale):
    look = ["sh", "-c", "grep -E '^Sig(Ign|Blk)' /proc/self/status; env | sort; ls /proc/self/fd"]

    def seen(*prefix):
        environment = {"PATH": os.environ["PATH"], **locale}
        return subprocess.run(["nohup", *prefix, *look], env=environment, capture_output=True, text=True).stdout

    assert seen(sys.executable, "-m", "preflight", *run, "--") == seen() != ""


def test_a_closed_stderr_does_not_stop_the_launch(run):
    words = ["sh", "-c", 'exec "$@" 2>&-', "sh", sys.executable, "-m", "preflight", *run, "--", "echo", "ran"]
    assert subprocess.run(words, capture_output=True, text=True).stdout == "ran\n"


def test_a_failed_check_stops_the_launch_and_says_how_to_go_on(run):
    job = ["--nproc=9", "--", "echo", "ran"]
    done = run_preflight(*run, *job)
    assert (done.stdout, done.returncode) == ("", 1)
    assert "to launch anyway, add --ignore cuda.devices" in done.stderr
    assert run_preflight(*run, "--ignore=cuda.devices", *job).stdout == "ran\n"


def test_strict_stops_on_a_warning_and_json_stays_json(run):
    done = run_preflight(*run, "--strict", "--format=json", "--", "echo", "ran")
    assert (done.stdout, done.returncode, json.loads(done.stderr)["status"]) == ("", 1, "warn")


@pytest.mark.parametrize(
    ("flag", "options", "code"),
    [
        ("--nproc=2", "--nproc_per_node=4", 2),
        ("--nproc=2", "--standalone", 2),
        ("--nproc=2", "--nproc_per_node=gpu", 2),
        ("--nnodes=2", "--nnodes=1", 2),
        ("--nproc=4", "--nproc_per_node=4", 0),
        ("--nproc=8", "--nproc_per_node=gpu", 0),
    ],
)
def test_a_count_that_contradicts_the_command(run, tmp_path, flag, options, code):
    (tmp_path / "torchrun").write_text("echo ran")  # without a #! line, too
    (tmp_path / "torchrun").chmod(0o755)
    done = run_preflight(*run, flag, "--", "./torchrun", options, "train.py")
    assert (done.returncode, done.stdout) == (code, "" if code else "ran\n")
    assert ("but the command starts" in done.stderr) == bool(code)


@pytest.mark.parametrize("words", [[], ["--"], ["--config=gone.yaml", "--", "echo", "ran"]])
def test_bad_input_launches_nothing(run, words):
    done = run_preflight(*run, *words)
    assert (done.stdout, done.returncode) == ("", 2)


def test_a_bug_of_ours_is_said_and_the_job_is_launched(run, tmp_path):
    check = "@preflight.check('site.x')\ndef x(ctx): ..."
    (tmp_path / "breaks.py").write_text(f"import preflight.engine\npreflight.engine.estimate = None\n{check}")
    done = run_preflight(*run, "--plugin=breaks.py", "--", "sh", "-c", "echo ran; exit 5")
    assert (done.stdout, done.returncode) == ("ran\n", 5)
    assert "a bug in preflight" in done.stderr
    assert "launching anyway" in done.stderr


@pytest.mark.parametrize(("program", "code"), [("no-such-program", 127), ("./machine.json", 126)])
def test_a_command_that_cannot_start_exits_as_in_a_shell(run, program, code):
    done = run_preflight(*run, "--", program)
    assert done.returncode == code
    assert f"cannot run {program}" in done.stderr
