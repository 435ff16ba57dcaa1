"""system.platform, and that a plain check needs nothing that Windows lacks."""

import json
import os
import subprocess
import sys
from textwrap import dedent

import pytest

from preflight.records.script import Import, ScriptFacts
from tests.checks.cuda import foreign
from tests.stubs.binaries import write
from tests.support import text_of, verdicts

WINDOWS = {"platform": "win32"}
WORKERS = {"launch.nproc": 1, "loader.num_workers": 8}
UNGUARDED = foreign(WORKERS, script=ScriptFacts(unguarded_start="train.py:6"))


def with_memory(swap, cuda="12.8"):
    return {"platform": "win32", "memory": {"total": "16GiB", "swap": swap}, "torch": {"cuda": cuda}}


@pytest.mark.parametrize(
    ("job", "machine", "status", "words"),
    [
        (foreign({"launch.backend": "nccl"}), WINDOWS, "fail", "gloo"),
        (foreign({}, {"launch.backend": "nccl"}), WINDOWS, "warn", "no NCCL"),
        (foreign({"launch.nproc": 2}), WINDOWS, "warn", "no NCCL"),
        (foreign({"launch.nproc": 1}), WINDOWS, "pass", ""),
        (foreign({"launch.nproc": 2, "launch.backend": "gloo"}), WINDOWS, "pass", ""),
        (foreign({"launch.backend": "nccl"}), {"platform": "linux"}, "skip", ""),
        (UNGUARDED, WINDOWS, "fail", 'if __name__ == "__main__":'),
        (UNGUARDED, {"platform": "darwin"}, "fail", "by spawn"),
        (UNGUARDED, {"platform": "linux", "python": {"version": "3.14"}}, "fail", "by forkserver"),
        (UNGUARDED, {"platform": "linux", "python": {"version": "3.14", "guessed": True}}, "warn", "only a warning"),
        (UNGUARDED, {"platform": "linux"}, "skip", ""),
        (foreign(script=ScriptFacts(import_sites=(Import("resource", "train.py:2"),))), WINDOWS, "fail", "resource"),
        ({"train.compile": True}, WINDOWS | {"imports": {"missing": ["triton"]}}, "warn", "triton-windows"),
        (WORKERS, with_memory("2GiB", "11.3"), "warn", "use 5 workers"),
        (WORKERS, with_memory("2GiB"), "pass", ""),
        (WORKERS, with_memory("32GiB", "11.3"), "pass", ""),
    ],
)
def test_platform(job, machine, status, words):
    verdict = verdicts(job, machine)["system.platform"]
    assert verdict.status == status
    assert words in text_of(verdict)


# The standard library and psutil have chosen their platform's code by the time that it is taken away.
AS_ON_WINDOWS = """
    import ctypes, multiprocessing, os, pathlib, platform, selectors, shutil, signal, socket, subprocess, sys, sysconfig
    import concurrent.futures, glob, mmap, random, select, tempfile, uuid, zipfile
    import psutil, pynvml, rich.console

    for name in "fcntl grp posix pty pwd readline resource syslog termios tty".split():
        sys.modules[name] = None
    absent = {
        os: '''fork forkpty getuid geteuid getgid getpgid killpg setsid uname statvfs sysconf pread sched_getaffinity
            getloadavg posix_fadvise register_at_fork mkfifo O_NONBLOCK O_CLOEXEC O_NOFOLLOW O_DIRECTORY''',
        signal: "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 SIGUSR2 alarm setitimer pthread_sigmask",
        socket: "AF_UNIX AF_NETLINK AF_PACKET",
        select: "poll epoll",
    }

    class Without:
        def __init__(self, module, names):
            vars(self).update({name: value for name, value in vars(module).items() if name not in names.split()})

    for module, names in absent.items():
        sys.modules[module.__name__] = Without(module, names)
    sys.platform = "win32"
    shutil.which = lambda command, path=None: None  # it would ask Windows itself

    from preflight.__main__ import main
    sys.exit(main())
"""


@pytest.mark.parametrize("format", ["json", "table"])
def test_a_plain_check_needs_nothing_that_only_posix_has(tmp_path, format):
    safetensors = pytest.importorskip("safetensors.numpy")
    numpy = pytest.importorskip("numpy")
    write(tmp_path / "model/config.json", '{"model_type": "gpt2"}')
    safetensors.save_file({"weight": numpy.zeros(4)}, tmp_path / "model/model.safetensors")
    write(tmp_path / "data/train.jsonl", '{"text": "a"}\n')
    write(tmp_path / "train.py", "import torch, yaml\n")
    write(tmp_path / "job.yaml", "model.path: model\ndataset.path: data\ntrain: {batch_size: 2, output_dir: out}\n")
    write(tmp_path / "run.sh", "#!/bin/sh\ntorchrun --nproc_per_node 2 train.py\n")
    command = [sys.executable, "-c", dedent(AS_ON_WINDOWS), "--format", format, "--config", "job.yaml", "-v"]
    environment = os.environ | {"PREFLIGHT_DEBUG": "1"}
    done = subprocess.run(
        [*command, "--config", "run.sh"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert not done.stderr and "system.platform" in done.stdout and "crashed" not in done.stdout
    if format == "json":
        machine = json.loads(done.stdout)["machine"]
        assert (machine["platform"], machine["unread"]) == ("win32", None)
        assert machine["memory"]["total"] and machine["packages"]
