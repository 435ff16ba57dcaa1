"""`--live`, with real children of a real torch."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time

import psutil
import pytest

from preflight.live import agent
from preflight.live.smoke import local_ranks_for
from preflight.records.live import Outcome
from tests.support import context_for, run_preflight

CPU_JOB = ("--set", "launch.device=cpu")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
SEGFAULT = "import ctypes\nctypes.string_at(0)\n"
# It starts a process that leaves the group, notes both, and never returns.
HANG = """\
import os, subprocess, sys, time
stray = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
with open(__file__ + ".draft", "w") as file: file.write(f"{os.getpid()} {stray.pid}")
os.rename(__file__ + ".draft", __file__ + ".pids")
time.sleep(600)
"""
# Three GPUs that compute on the CPU: the second gets one value wrong, and the third takes its process down.
PRETEND_GPUS = """\
import os, sys
if any(word.endswith("agent.py") for word in sys.orig_argv):
    import torch
    torch.cuda.init, torch.cuda.device_count, torch.cuda.get_device_name = lambda: None, lambda: 3, lambda n: "Pretend"
    real = torch.Tensor.to
    def to(tensor, where):
        if where == "cuda:2":
            os.abort()
        if where == "cuda:1":
            tensor = tensor.clone()
            tensor[0, 0] += 1
        return tensor if isinstance(where, str) else real(tensor, where)
    torch.Tensor.to = to
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loopback name and signals")


@pytest.fixture(autouse=True)
def time_enough_on_a_busy_machine(plain_environment, monkeypatch):
    monkeypatch.setenv("PREFLIGHT_LIVE_SECONDS", "280")


def live_checks(*arguments, **options):
    done = run_preflight("--live", "--format", "json", *arguments, **options)
    assert done.stdout, done.stderr
    return done.returncode, {check["id"]: check for check in json.loads(done.stdout)["checks"]}


def words(check):
    return "\n".join([check["summary"], *check["details"], *(fix["text"] for fix in check["fixes"])])


def modules(folder, **sources):
    """The variables that put these modules before the installed ones. An empty `torch` imports at once."""
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    return {"PYTHONPATH": str(folder)}


def survivors(pids_file):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, pids_file.read_text().split()) if is_alive(pid)]


def in_private_shm(size, *arguments):
    """The report, and what is left in a /dev/shm and a TMPDIR of its own."""
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"', "-"]
    if subprocess.run(["sh", "-c", '"$@"', "-", *mount, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a private /dev/shm")
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a worker's socket
        then_list = ["sh", "-c", '"$@"; find /dev/shm "$TMPDIR" -mindepth 1 >&2', "-"]
        command = [*mount, *then_list, sys.executable, "-m", "preflight", "--live", "--format", "json", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | LOOPBACK | {"TMPDIR": folder})
    return {check["id"]: check for check in json.loads(done.stdout)["checks"]}, done.stderr


def test_a_working_stack_passes_and_leaves_nothing_behind():
    checks, left = in_private_shm("64m", *CPU_JOB, "--nproc", "3", "--set", "loader.start_method=spawn")
    assert [checks[f"live.{test}"]["status"] for test in agent.TESTS] == ["pass", "skip", "pass", "pass"]
    assert checks["live.allreduce"]["summary"] == "3 ranks summed correctly over gloo"
    assert left == ""


def test_a_worker_without_room_in_shm_fails_the_loader():
    checks, left = in_private_shm("256k", *CPU_JOB, "--set", "loader.num_workers=2", "--select", "live.loader")
    assert checks["live.loader"]["status"] == "fail"
    assert "--shm-size" in words(checks["live.loader"])
    assert left == ""


def test_the_all_reduce_uses_the_jobs_variables():
    job = (*CPU_JOB, "--nproc", "2", "--set", "launch.env={GLOO_SOCKET_IFNAME: absent0}")
    code, checks = live_checks(*job, "--select", "live.allreduce", env=LOOPBACK)
    assert (code, checks["live.allreduce"]["status"]) == (1, "fail")
    assert "absent0" in words(checks["live.allreduce"])


def test_each_gpu_gets_its_own_row(tmp_path):
    env = modules(tmp_path, sitecustomize=PRETEND_GPUS)
    code, checks = live_checks("--nproc", "3", "--select", "live.gpu", env=env)
    text = words(checks["live.gpu"])
    assert code == 1
    assert "GPU 1: " in text and "product are wrong" in text
    assert "GPU 2: killed by SIGABRT" in text
    assert "1 GPU multiplied correctly" in text


def test_an_extension_that_dies_is_a_row_and_the_others_still_run(tmp_path):
    sources = {"crasher": SEGFAULT, "quitter": "import os; os._exit(7)", "noisy": "print('{'); __version__ = '1.2'"}
    env = modules(tmp_path, torch="", unlinked="raise ImportError('undefined symbol: _ZN2at')", **sources)
    needs = "requires.extensions=[crasher, quitter, unlinked, noisy]"
    code, checks = live_checks("--set", needs, "--select", "live.imports", env=env, cwd=tmp_path)
    text = words(checks["live.imports"])
    assert (code, checks["live.imports"]["status"]) == (1, "fail")
    assert "import crasher: killed by SIGSEGV" in text
    assert "import quitter: exit code 7" in text
    assert "undefined symbol" in text and "rebuild unlinked" in text
    assert "imported torch, noisy 1.2" in text
    assert not list(tmp_path.glob("core*"))


def test_an_ignored_extension_is_never_imported(tmp_path):
    env = modules(tmp_path, torch="", marker="open(__file__ + '.ran', 'w')")
    choice = ("--select", "live.imports", "--ignore", "live.imports:marker")
    code, checks = live_checks("--set", "requires.extensions=[marker]", *choice, env=env)
    assert (code, checks["live.imports"]["status"]) == (0, "pass")
    assert not (tmp_path / "marker.py.ran").exists()


def test_an_import_that_hangs_is_a_row_that_says_where(tmp_path):
    env = modules(tmp_path, torch=HANG) | {"PREFLIGHT_LIVE_SECONDS": "4"}
    code, checks = live_checks("--select", "live", env=env)
    assert (code, checks["live.imports"]["summary"]) == (1, "import torch: no answer in 4 s")
    assert f"at {tmp_path}/torch.py:5" in checks["live.imports"]["details"]
    assert checks["live.loader"]["summary"] == "torch does not import"
    assert survivors(tmp_path / "torch.py.pids") == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing_behind(tmp_path, ending):
    (scratch := tmp_path / "scratch").mkdir()
    env, pids = os.environ | modules(tmp_path, torch=HANG) | {"TMPDIR": str(scratch)}, tmp_path / "torch.py.pids"
    with subprocess.Popen(
        [sys.executable, "-m", "preflight", "--live"],
        env=env,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as process:
        while process.poll() is None and not pids.exists():
            time.sleep(0.05)
        process.send_signal(ending)
        assert (process.communicate(timeout=120)[1], process.returncode) == (b"", 128 + ending)
    assert survivors(pids) == []
    assert list(scratch.iterdir()) == []


def test_a_terminal_is_told_what_is_being_tested(tmp_path):
    screen, terminal = os.openpty()
    env = os.environ | modules(tmp_path, torch="import time; time.sleep(600)")
    command = [sys.executable, "-m", "preflight", "--live"]
    with open(screen, "rb", 0) as output, subprocess.Popen(command, env=env, stderr=terminal) as process:
        os.close(terminal)
        seen = b""
        while b"live: importing torch" not in seen:
            seen += output.read(4096)  # raises once the process has gone
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM


def test_without_the_flag_nothing_is_imported(tmp_path):
    done = run_preflight("--select", "live", env=modules(tmp_path, torch="open(__file__ + '.ran', 'w')"))
    assert "needs --live" in done.stdout
    assert not (tmp_path / "torch.py.ran").exists()


def test_a_bad_time_limit_is_bad_input():
    done = run_preflight("--live", env={"PREFLIGHT_LIVE_SECONDS": "soon"})
    assert done.returncode == 2
    assert "PREFLIGHT_LIVE_SECONDS is 'soon'" in done.stderr


@pytest.mark.parametrize(
    ("job", "machine", "team"),
    [
        (None, {}, ("nccl", 8)),
        (None, {"gpus": []}, ("gloo", 2)),
        ({"launch.nproc": 6}, {}, ("nccl", 6)),
        ({"launch.nproc": 6, "launch.backend": "gloo"}, {"env": {"CUDA_VISIBLE_DEVICES": "0"}}, ("gloo", 6)),
        ({"launch.nproc": 8}, {"env": {"CUDA_VISIBLE_DEVICES": "3"}}, ("nccl", 1)),
        ({"launch.nproc": 8}, {"memory": {"available": "4GiB"}}, ("nccl", 4)),
    ],
)
def test_the_team_is_the_jobs_as_far_as_the_machine_allows(job, machine, team):
    assert local_ranks_for(context_for(job, machine), []) == team


def test_gpus_that_only_torch_sees_join_the_team():
    ctx = context_for(None, {"gpus": [], "accelerator": "amd", "torch": {"flavour": "rocm", "cuda": None}})
    assert local_ranks_for(ctx, [Outcome("gpu", str(number), "ok", "MI300X") for number in range(4)]) == ("nccl", 4)
