"""A real run records what the script read, however it read it, and not what the job itself writes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.job import read_job
from preflight.measure.inputs import inputs_of
from preflight.measurements.changes import find_changes
from preflight.measurements.fingerprint import fingerprint_before, with_inputs
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.request import Request
from tests.runner.virtual_gpu.harness import cuda_torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the runner needs Linux")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def measure(source, command=(sys.executable, "train.py"), ranks=1):
    """Run a script, and return the function that names the edits since."""
    from preflight.runner import supervisor
    from preflight.runner.spec import Hardware, RankLayout, RunOptions, RunSpec

    Path("train.py").write_text(source)
    request = Request(command=command)
    spec = read_job(request)
    before = fingerprint_before(request, spec)
    options, layout = RunOptions(1, 120), RankLayout(nproc=ranks)
    run = supervisor.run(RunSpec(command, dict(os.environ), sys.executable, Hardware("none"), options, layout, ranks))
    assert run.ending.code == 0, run.ending.output
    measurement = with_inputs(Measurement(), before, request, inputs_of(run))
    return lambda: find_changes(measurement, request, spec, Machine()).edits


def test_a_link_that_c_code_followed_now_leads_elsewhere():
    Path("small.bin").write_bytes(bytes(8))
    Path("large.bin").write_bytes(bytes(8000))
    os.symlink("small.bin", "current.bin")
    edits = measure("import ctypes\nctypes.CDLL(None).fopen(b'current.bin', b'r')\n")
    assert edits() == ()
    os.unlink("current.bin")
    os.symlink("large.bin", "current.bin")
    assert edits() == ("current.bin",)


def test_what_only_the_second_rank_reads(monkeypatch):
    Path("shards").mkdir()
    source = "import os\nif os.environ['RANK'] == '1':\n    os.getenv('WIDTH'), os.listdir('shards')\n"
    launch = f'for n in 0 1; do RANK=$n LOCAL_RANK=$n WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 "{sys.executable}" train.py; done'
    edits = measure(source, ("bash", "-c", launch), ranks=2)
    monkeypatch.setenv("WIDTH", "8192")
    Path("shards/1.tar").touch()
    assert edits() == ("shards/*", "$WIDTH")


def test_the_real_jobs_logs_and_checkpoints_are_no_edit():
    pytest.importorskip("torch")
    for folder in ("logs", "saves"):
        Path(folder).mkdir()
    Path("last.pt").write_bytes(bytes(8))
    Path("train.txt").write_text("short")
    edits = measure(
        "import os, torch\n"
        "open('train.txt').read(), open('last.pt', 'rb').read(), os.listdir('logs'), os.listdir('saves')\n"
        "print('loss', file=open('logs/1.log', 'a'))\n"
        "torch.save({}, 'saves/1.pt')\n"
        "torch.save({}, f='last.pt')\n"
    )
    for name in ("logs/2.log", "saves/2.pt", "last.pt"):
        Path(name).write_bytes(bytes(80))
    assert edits() == ()
    Path("train.txt").write_text("other")
    assert edits() == ("train.txt",)


@cuda_torch  # the extra that brings it also brings `datasets`
def test_a_file_that_datasets_has_in_its_cache(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("train.jsonl").write_text('{"text": "short"}\n')
    source = "import datasets\ndatasets.load_dataset('json', data_files='train.jsonl', cache_dir='.cache')\n"
    subprocess.run([sys.executable, "-c", source], check=True)
    edits = measure(source)
    assert edits() == ()
    Path("train.jsonl").write_text('{"text": "much longer"}\n')
    assert edits() == ("train.jsonl",)
