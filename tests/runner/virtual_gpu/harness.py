"""Runs a test's body in a process that has a virtual GPU."""

import atexit
import functools
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from preflight.records.cards import parse_choice
from preflight.runner import virtual_gpu

ROOT = Path(__file__).parents[3]


def has_cuda_torch():
    requirements = importlib.metadata.requires("torch") or ()
    return any(name.startswith(("nvidia-", "cuda-")) for name in requirements)


def cuda_torch(test):
    """Mark a test that needs a CUDA build of torch. With one, a library that is not built is a failure."""
    return pytest.mark.cuda_torch(pytest.mark.skipif(not has_cuda_torch(), reason="torch is built without CUDA")(test))


def cards(choice):
    card, count = parse_choice(choice)
    return virtual_gpu.gpus_of(card, count or 1)


@functools.cache
def _server():
    assert virtual_gpu.why_unavailable() is None
    folder = tempfile.TemporaryDirectory()
    env = os.environ | virtual_gpu.environment((), folder.name)
    env.pop("CUDA_VISIBLE_DEVICES", None)
    command = [sys.executable, "-m", "tests.runner.virtual_gpu.server"]
    server = subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(lambda: (server.communicate(), folder.cleanup()))
    return server


def run_body(body, gpus, env, arguments):
    """Return the exit code, the output and the virtual GPU's faults."""
    with tempfile.TemporaryDirectory() as folder:
        gpus = cards(gpus) if isinstance(gpus, str) else gpus
        order = {"module": body.__module__, "name": body.__name__, "arguments": arguments, "folder": folder}
        server = _server()
        print(json.dumps(order | {"env": virtual_gpu.environment(gpus, folder) | env}), file=server.stdin, flush=True)
        code = int(server.stdout.readline())
        return code, Path(folder, "output").read_text(errors="replace"), virtual_gpu.faults(folder)


def on_virtual_gpu(gpus="H100", needs=(), fault=None, **env):
    """Make a test of a function that runs on these cards. Its arguments must be JSON, so it takes no fixtures.

    With `fault`, it must die, and the virtual GPU must take the blame in these words.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            for module in needs:
                if not importlib.util.find_spec(module):
                    pytest.skip(f"{module} is not installed")
            code, output, faults = run_body(body, gpus, env, arguments)
            assert bool(code) == bool(fault), f"{output}\n{faults}"
            assert faults == ((fault,) if fault else ()), faults

        test.body = body
        return cuda_torch(test)

    return decorate
