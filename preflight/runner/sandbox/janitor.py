"""Removing what a measurement leaves: processes, shared memory and folders.

Whatever is made is first written in a ledger. If preflight is killed, a second process cleans up by it; if that one is
killed too, the next measurement does.
"""

import fcntl
import glob
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import psutil

from preflight.runner.agent.fence import RECEIVED, Fence
from preflight.runner.sandbox import downloads

PREFIX = "preflight-scratch-"
MARK = "PREFLIGHT_MEASUREMENT"  # inherited, so it finds a process that has left its session and lost its parent
LEDGER = "ledger"
OWN = "own"  # the folder in which the script's writes are real
DYING_SECONDS = 5.0

# It imports nothing of ours unless it is needed. Its input closes when preflight is gone, however that came about.
_JANITOR = """\
import signal, sys
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
    signal.signal(number, signal.SIG_IGN)
sys.stdin.read()
sys.path[:] = sys.argv[2:]
from preflight.runner.sandbox.janitor import clean_up
clean_up(sys.argv[1])
"""


class CleanupLedger:
    """The list of what there is to clean up."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def add(self, kind: str, value: object) -> None:
        """Record a `path` to remove, or a `cache` and its mirror."""
        with suppress(OSError):  # a full disk must not stop the cleaning up
            print(json.dumps([kind, value]), file=self._file, flush=True)

    def add_session(self, pid: int) -> None:
        """Record a session by its leader, whose start time tells it from a later process of the same id."""
        with suppress(psutil.Error):
            self.add("session", (pid, psutil.Process(pid).create_time()))


@contextmanager
def on_duty(root: str) -> Iterator[CleanupLedger]:
    """Create the folder with its ledger, and see that all is cleaned up when the block or this process ends."""
    command = [sys.executable, "-B", "-c", _JANITOR, root, *map(os.path.abspath, sys.path)]
    quiet = subprocess.DEVNULL
    # A signal that interrupts our own cleaning up leaves the rest to the janitor, for which `with` waits.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/", start_new_session=True
    ) as janitor:
        os.mkdir(root, 0o700)
        with open(os.path.join(root, LEDGER), "x", encoding="utf-8") as file:
            ledger = CleanupLedger(file)
            with suppress(OSError):  # without locks, nobody can tell that the folder is abandoned
                fcntl.flock(file, fcntl.LOCK_EX)
                ledger.add("host", socket.gethostname())
            try:
                yield ledger
            finally:
                clean_up(root)
                janitor.kill()


def finish(root: str) -> int:
    """End the measurement's processes and keep their finished downloads. Return the size of those."""
    entries = _read_ledger(root)
    _end_processes(root, dict(entries["session"]))
    received = Fence(os.path.join(root, OWN), is_up=False).records(RECEIVED)
    return sum(downloads.keep(mirror, cache, received) for mirror, cache in entries["cache"])


def clean_up(root: str) -> None:
    """Finish the measurement, then remove all that it made."""
    finish(root)
    _remove_all([*_read_ledger(root)["path"], root])


def clean_up_abandoned(folder: str) -> None:
    """Remove what this user's measurements on this host left, when even their janitor was killed."""
    for root in glob.glob(os.path.join(glob.escape(folder), f"{PREFIX}*")):
        with suppress(OSError):
            status = os.lstat(root)
            if status.st_uid != os.getuid() or status.st_mode != stat.S_IFDIR | 0o700:
                continue
            with open(os.path.join(root, LEDGER), "r+", encoding="utf-8") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                entries = _read_ledger(root)
                if entries["host"] == [socket.gethostname()]:
                    # By now, a session's id or a name that the script chose may be somebody else's.
                    _end_processes(root, {})
                    _remove_all(path for path in (*entries["path"], root) if os.path.basename(root) in path)


def _read_ledger(root: str) -> defaultdict[str, list[Any]]:
    entries = defaultdict(list)
    with suppress(OSError, ValueError), open(os.path.join(root, LEDGER), encoding="utf-8") as file:
        for kind, value in map(json.loads, file):
            entries[kind].append(value)
    return entries


def _end_processes(root: str, sessions: Mapping[int, float]) -> None:
    """Kill until none is left, as one may fork meanwhile."""
    deadline = time.monotonic() + DYING_SECONDS
    while (processes := _processes(root, sessions)) and time.monotonic() < deadline:
        for process in processes:
            with suppress(psutil.Error):
                process.suspend()
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)


def _processes(root: str, sessions: Mapping[int, float]) -> set[psutil.Process]:
    ours = {pid for pid, started in sessions.items() if not _is_reused(pid, started)}
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_ours = os.getsid(process.pid) in ours or process.environ().get(MARK) == root
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                found.update([process, *process.children(recursive=True)])
    return found


def _is_reused(pid: int, started: float) -> bool:
    try:
        return psutil.Process(pid).create_time() != started
    except psutil.Error:
        return False


def _remove_all(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            _remove(path)


def _remove(path: str) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    shutil.rmtree(path, ignore_errors=True)
    for folder, folders, _ in os.walk(path):  # the script may have made folders that even their owner cannot empty
        for name in folders:
            if not os.path.islink(inner := os.path.join(folder, name)):
                os.chmod(inner, 0o700)
    shutil.rmtree(path, ignore_errors=True)
