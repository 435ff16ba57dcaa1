import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.runner.sandbox import Sandbox

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def state_of(folder):
    """All that can be seen of a tree: content, modes, owners, link counts and times of change."""
    state = {}
    for path in (Path(folder), *Path(folder).rglob("*")):
        status = path.lstat()
        content = path.read_bytes() if path.is_file() and status.st_size < 2**20 else None
        state[path] = (content, status.st_mode, status.st_uid, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns)
    return state


def run(command):
    """Run a command in scratch space, and see that the working directory stays as it was."""
    before = state_of(".")
    with Sandbox() as scratch:
        env = scratch.variables(os.environ)
        done = subprocess.run(scratch.command(command, env), env=env, capture_output=True, text=True, timeout=300)
    assert state_of(".") == before
    done.summary = scratch.summary
    return done


def output_of(command):
    done = run(command)
    assert done.returncode == 0, done.stderr
    return done.stdout


def python(source):
    return [sys.executable, "-c", source]


def shell(source):
    return ["bash", "-ec", source]
