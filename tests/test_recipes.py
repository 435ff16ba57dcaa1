"""The recipes, as they stand in the docs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.records.units import GiB
from tests.job.support import config, scratch_folder, values, warnings, write  # noqa: F401
from tests.support import HEALTHY, context_for

PAGE = (Path(__file__).parent.parent / "docs/launching.md").read_text(encoding="utf-8")
HUGE = "{dataset.cache: ram, dataset.samples: 1000000, dataset.sample_bytes: 1GiB, launch.device: cpu}"

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")


def recipe(part):
    return next(block for block in re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL) if part in block)


def bash(script):
    """With this Python's preflight, and a torchrun that only says that it ran."""
    for name, text in (("preflight", f'exec "{sys.executable}" -m preflight "$@"'), ("torchrun", 'echo ran "$@"')):
        Path(write(f"bin/{name}", f"#!/bin/sh\n{text}\n")).chmod(0o755)
    environment = os.environ | {"PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)


@pytest.mark.parametrize("part", ["preflight run --config train.yaml -- torchrun", "bash train.sh 6"])
def test_bash(part):
    write("train.sh", "torchrun --nproc_per_node $1 train.py --config train.yaml")
    write("train.yaml", HUGE)
    assert bash(recipe(part)).returncode == 1
    write("train.yaml", "launch.device: cpu")
    assert bash("export PREFLIGHT_IGNORE=memory.host,dist\n" + recipe(part)).stdout.startswith("ran --nproc_per_node 6")


def test_slurm():
    spec = config("job.sbatch", recipe("#SBATCH"))
    assert values(spec, "launch.nnodes", "launch.nproc", "resources.memory") == (2, 8, 500 * GiB)
    assert not warnings(spec)


def test_kubernetes():
    job = context_for(config("job.yaml", recipe("kind: Job"))).job
    assert (job.launch.nproc, job.resources.memory, job.resources.shm) == (4, 200 * GiB, 16 * GiB)


def test_ci():
    write("node.json", json.dumps(HEALTHY))
    write("configs/small.yaml", "model.params: 1M")
    assert bash(recipe("report.md")).returncode == 0
    write("configs/huge.yaml", HUGE)
    assert bash(recipe("report.md")).returncode == 1
    assert "huge.yaml" in Path("report.md").read_text(encoding="utf-8")


def test_from_the_training_script():
    write("train.yaml", HUGE)
    done = subprocess.run([sys.executable, write("train.py", recipe("run_checks"))], capture_output=True, text=True)
    assert re.search(r"ChecksFailed: .*memory\.host", done.stderr)
