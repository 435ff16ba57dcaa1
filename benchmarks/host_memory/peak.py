"""Launching a command, and measuring the peak of its unreclaimable memory. Linux only."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

POLL_SECONDS = 0.02


class Peak(NamedTuple):
    total: int  # anonymous memory of the whole process tree, shared pages counted once, plus /dev/shm
    shm: int


def torchrun(ranks, script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return [*launcher, str(script), *map(str, arguments)]


def with_private_shm(command, size="8g"):
    """The command with an empty /dev/shm of its own, which ends with it."""
    mount = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    unshare = ["unshare", "--mount"] + (["--map-root-user"] if os.geteuid() else [])
    return [*unshare, "sh", "-c", mount, "sh", *map(str, command)]


@cache
def can_have_private_shm():
    return (
        bool(shutil.which("unshare")) and not subprocess.run(with_private_shm(["true"]), capture_output=True).returncode
    )


def measure_peak(command, cwd=None, timeout=900):
    """Runs the command to its end. Without the right to mount, other users of /dev/shm disturb the figure."""
    is_private = can_have_private_shm()
    shm_before = 0 if is_private else _used("/dev/shm")
    total = shm = 0
    with tempfile.TemporaryFile("w+") as output:
        launched = psutil.Popen(
            with_private_shm(command) if is_private else command,
            cwd=cwd,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
        )
        deadline = time.monotonic() + timeout
        try:
            while launched.poll() is None and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                with suppress(OSError, psutil.Error):  # a process ended while it was read
                    path = f"/proc/{launched.pid}/root/dev/shm"
                    is_mounted = not is_private or os.stat(path).st_dev != os.stat("/dev/shm").st_dev
                    used = max(0, _used(path) - shm_before) if is_mounted else 0
                    total, shm = max(total, _anonymous(launched) + used), max(shm, used)
        finally:
            _end(launched)
        if launched.returncode:
            output.seek(0)
            raise RuntimeError(f"{command} ended with {launched.returncode}:\n{output.read()[-4000:]}")
    return Peak(total, shm)


def _used(path):
    """By `statvfs`, since torch unlinks its segments at once."""
    usage = os.statvfs(path)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


def _anonymous(root):
    """Summed RSS overstates a forked tree several times over; PSS divides each page among its sharers."""
    tree = [process for process in (root, *root.children(recursive=True)) if process.memory_info().rss]
    kib = 0
    for process in tree:
        for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
            kib += int(line.split()[1]) if line.startswith("Pss_Anon:") else 0
    # The shares of a process that ended meanwhile have passed to the others, and may be counted twice.
    return kib * 1024 if all(process.memory_info().rss for process in tree) else 0


def _end(root):
    if root.poll() is None:
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.Error):
                process.kill()
        root.wait()
