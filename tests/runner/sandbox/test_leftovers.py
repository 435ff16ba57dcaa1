"""No process, segment or folder outlives a measurement, however it ends."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from preflight.runner.sandbox import Sandbox
from tests.runner.sandbox.support import python, state_of

# Plays preflight. Its script leaves a daemon, a child without variables, shared memory and a locked folder.
SUPERVISOR = """
import os, subprocess, sys
from preflight.runner.sandbox import Sandbox
script = '''
exec 3> /dev/shm/left-$$; mkdir -p locked/in; chmod 500 locked; echo new > out/last.pt
daemon=$(setsid sleep 60 > /dev/null & echo $!)
env -i sleep 60 &
echo $$ $daemon $!; wait
'''
with Sandbox(keep_writes=sys.argv[1] == "True") as scratch:
    env = scratch.variables(os.environ)
    child = subprocess.Popen(["bash", "-c", script], env=env, start_new_session=True, stdout=subprocess.PIPE, text=True)
    scratch.adopt(child.pid)
    pids = child.stdout.readline()
    scratch.segments.look([child.pid])
    print(pids, end="", flush=True)
    sys.stdin.read()
"""


def start(keep_writes=False):
    supervisor = subprocess.Popen(
        [*python(SUPERVISOR), str(keep_writes)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    pids = [int(pid) for pid in supervisor.stdout.readline().split()]
    (root,) = Path(os.environ["TMPDIR"]).iterdir()
    return supervisor, pids, [root, Path(f"/dev/shm/.{root.name}"), Path(f"/dev/shm/left-{pids[0]}")]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def what_is_left(pids, paths):
    deadline = time.monotonic() + 30
    while (left := [*filter(is_alive, pids), *filter(Path.exists, paths)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGUSR1, signal.SIGKILL])
def test_nothing_is_left(ending):
    before = state_of(".")
    supervisor, pids, paths = start()
    with supervisor:
        helpers = [child.pid for child in psutil.Process(supervisor.pid).children()]
        if ending:
            supervisor.send_signal(ending)
    assert what_is_left(pids + helpers, paths) == []
    assert state_of(".") == before


def test_kept_writes_stay_and_all_else_goes():
    supervisor, pids, paths = start(keep_writes=True)
    with supervisor:
        supervisor.kill()
    assert what_is_left(pids, paths) == []
    assert Path("out/last.pt").read_text() == "new\n"


def test_the_next_measurement_cleans_up_if_the_janitor_was_killed_too():
    supervisor, pids, paths = start()
    with supervisor:
        with Sandbox():
            assert paths[0].exists()  # it is in use
        (janitor,) = (child for child in psutil.Process(supervisor.pid).children() if child.pid not in pids)
        janitor.kill()
        supervisor.kill()
    with Sandbox():
        assert what_is_left(pids, paths) == []
