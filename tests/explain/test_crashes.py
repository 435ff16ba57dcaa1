"""Logs made by really crashing torchrun."""

import importlib.util
import socket
import subprocess
import sys

import pytest

from tests.explain.logs import explained

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")

# Only the ranks that need torch import it, which keeps these quick.
SCRIPT = """
import ctypes, os, signal, sys, time

how, rank = sys.argv[1], int(os.environ["RANK"])
print("Loading the dataset", flush=True)
if how == "shm":
    import torch
    next(iter(torch.utils.data.DataLoader(torch.zeros(8, 1024, 1024), batch_size=8, num_workers=1, timeout=60)))
if how == "kill":
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL) if rank else dist.barrier()
if rank == 1 and how == "segfault":
    ctypes.string_at(0)
if rank == 1 and how == "exception":
    raise ValueError("a label is " + "missing")
if how != "clean":
    time.sleep(120)
"""


def launch(tmp_path, how, *options, wrapper=()):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [*wrapper, sys.executable, "-m", "torch.distributed.run", *options, "train.py", how]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=300)
    assert (done.returncode == 0) == (how == "clean")
    return explained(done.stdout).causes


@pytest.mark.parametrize(("how", "id"), [("kill", "host-oom"), ("segfault", "segfault")])
def test_a_signal(tmp_path, how, id):
    (cause,) = launch(tmp_path, how, "--standalone", "--nproc-per-node=2")
    assert (cause.id, cause.rank, cause.doing) == (id, 1, "loading data")


def test_an_exception_at_every_restart(tmp_path):
    (cause,) = launch(tmp_path, "exception", "--standalone", "--nproc-per-node=2", "--max-restarts=1", "--tee=3")
    assert (cause.id, cause.rank, cause.summary) == ("python-error", 1, "ValueError: a label is missing")


def test_a_port_clash(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        (cause,) = launch(tmp_path, "wait", f"--master-port={holder.getsockname()[1]}")
    assert (cause.id, cause.certainty) == ("port-in-use", "certain")


def test_a_full_dev_shm(tmp_path):
    private = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8m shm /dev/shm && "$@"',
        "-",
    ]
    if subprocess.run(["env", *private, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    assert [cause.id for cause in launch(tmp_path, "shm", "--standalone", wrapper=private)] == ["shm"]


def test_a_clean_run(tmp_path):
    assert launch(tmp_path, "clean", "--standalone", "--nproc-per-node=2") == ()
