"""Small training scripts, and a way to measure them with the real command."""

import json
import os
import sys
import textwrap

import psutil
import pytest

from tests.runner.virtual_gpu.harness import has_cuda_torch
from tests.support import run_preflight

MiB = 2**20

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="measure reads /proc")
cpu_torch = pytest.mark.skipif(has_cuda_torch(), reason="a CUDA build of torch gets the virtual GPU")

PROLOGUE = """
import os, sys, time
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

torch.multiprocessing.set_start_method("fork", force=True)  # these scripts have no `__main__` guard

def train(batches, model=None, each_step=lambda: None):
    model = torch.nn.Linear(8, 1) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        each_step()
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
"""


def write_script(folder, body, with_torch=True):
    (folder / "train.py").write_text(PROLOGUE * with_torch + textwrap.dedent(body))


def torchrun(ranks):
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "train.py"]


def python(*arguments):
    return [sys.executable, "train.py", *arguments]


def ranks(count):
    """Options that start the script once per rank, without the seconds that torchrun takes to import torch."""
    return ["--nproc", count, "--set", "launch.device=cpu"]


def machine_with(folder, memory):
    (folder / "machine.json").write_text(json.dumps({"memory": {"total": memory, "swap": 0}, "gpus": []}))
    return ["--machine", "machine.json"]


class Run:
    """The quick look, unless the options have `--cycle`."""

    def __init__(self, folder, *options, command=None, env=None):
        command = command or python()
        self.done = run_preflight(
            "measure", "--format=json", "--no-cycle", *options, "--", *command, cwd=folder, env=env
        )
        assert self.done.returncode in (0, 1, 4), self.done.stderr
        self.report = json.loads(self.done.stdout)
        self.host = self.report["estimates"]["host"]
        self.gpu = self.report["estimates"]["gpu"]
        self.checks = {check["id"]: check for check in self.report["checks"]}

    def value(self, key):
        return self.report["job"][key]["value"]

    def measured(self, name):
        part, _, field = name.partition(".")
        return self.report["measurement"][part][field]

    def status(self, id):
        return self.checks[id]["status"]

    def text(self, id):
        return json.dumps(self.checks[id], ensure_ascii=False)


def processes_in(folder):
    """The living processes that work in this folder."""
    found = psutil.process_iter(["cwd", "status", "cmdline"], ad_value="")  # one may end while it is read
    return [one for one in found if one.info["cwd"] == os.path.realpath(folder) and one.info["status"] != "zombie"]
