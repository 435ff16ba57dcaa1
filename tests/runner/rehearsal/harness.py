"""Rehearses a small script on the CPU, in a fraction of a second."""

import atexit
import functools
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from preflight.runner import events
from preflight.runner.agent.channel import Settings
from preflight.runner.stats import EventLog

ROOT = Path(__file__).parents[3]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="measure reads /proc")

PROLOGUE = """
import itertools, math, os, time
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

model = torch.nn.Sequential(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

def train_step(batch=None):
    model.train()(torch.ones(2, 8)).sum().backward()
    optimizer.step()

def evaluate(batches=(None,)):
    model.eval()
    with torch.no_grad():
        for batch in batches:
            model(torch.ones(2, 8))

def save():
    torch.save(model.state_dict(), "last.pt")

def seen(*values):
    with open("seen", "a") as file:
        print(*values, file=file)

def loader(samples, batch_size=1, **options):
    return DataLoader(TensorDataset(torch.zeros(samples)), batch_size=batch_size, **options)
"""


@functools.cache
def _server():
    command = [sys.executable, "-m", "tests.runner.rehearsal.server"]
    server = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.communicate)
    return server


class Rehearsed(EventLog):
    """The events of one rehearsal. `seen` has the lines that the script gave to `seen()`."""

    def __init__(self, folder, body, dies=False, **settings):
        super().__init__()
        (folder / "train.py").write_text(PROLOGUE + textwrap.dedent(body))
        (folder / "argument").write_text(json.dumps(Settings(5, "none", 1, rehearses=True, **settings)._asdict()))
        (folder / "seen").touch()
        print(json.dumps(str(folder)), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        for line in (folder / "results").read_text().splitlines():
            self.add(events.decode(json.loads(line)).event)
        self.seen = (folder / "seen").read_text().splitlines()
        self.progress = self.last(events.Progressed)
        self.real_steps = len(self.all(events.StepEnded))
        assert (status, self.has(events.ErrorRaised)) == (0, dies), (folder / "output").read_text()

    @property
    def counts(self):
        """The steps, evaluations and saves of the whole run."""
        assert self.has(events.ScriptEnded), f"it gave up after {self.real_steps} steps"
        return self.progress.step, self.progress.evaluations, self.progress.saves
