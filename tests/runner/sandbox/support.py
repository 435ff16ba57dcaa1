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


def run(command, **options):
    """Run a command in the sandbox, and see that the working directory stays as it was."""
    before = state_of(".")
    with Sandbox(**options) as sandbox:
        env = sandbox.variables(os.environ)
        done = subprocess.run(
            sandbox.command(command, env), env=env, capture_output=True, text=True, timeout=300, start_new_session=True
        )
        done.interference, done.files_read = sandbox.interference(), sandbox.files_read()
        done.files_written = sandbox.files_written()
    assert options.get("keep_writes") or state_of(".") == before
    done.summary, done.held = sandbox.summary, done.interference.summary
    return done


def succeeded(command, **options):
    done = run(command, **options)
    assert done.returncode == 0, done.stderr
    return done


def output_of(command, **options):
    return succeeded(command, **options).stdout


def with_clients(source):
    """A Python whose HTTP clients are followed, as the agent has them."""
    return python(f"from preflight.runner.agent.substitutes import network; network.install()\n{source}")


def compiled(source, *options):
    if subprocess.run(["cc", *options, "-xc", "-", "-o", "tool"], input=source.encode()).returncode:
        pytest.skip(f"cannot compile with {options}")
    return "./tool"


def python(source):
    return [sys.executable, "-c", source]


def shell(source):
    return ["bash", "-ec", source]
