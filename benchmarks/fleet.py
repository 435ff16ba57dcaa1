"""How node 0's work grows with the fleet: read every node's answer, fold them together, and render the report.

    python -m benchmarks.fleet

Each node is a described 8-GPU machine, judged by the real checks and encoded as it would cross the store.
About one in twenty has a fault or differs from the rest. Exits 1 unless the cost per node stays flat and every
report fits a screen of 80 x 24.
"""

import json
import os
import random
import sys
import time
import tracemalloc
from io import StringIO
from unittest.mock import patch

from preflight import engine
from preflight.fleet.merge import merge
from preflight.fleet.messages import node_data, node_from
from preflight.job.native import read_settings
from preflight.judge import Selection
from preflight.machine.file import machine_from
from preflight.plugins import load_checks
from preflight.records.fleet import Node
from preflight.records.request import Request
from preflight.records.source import Source
from preflight.records.spec import JobSpec
from preflight.records.units import GiB, MiB
from preflight.render.fleet import print_fleet
from preflight.render.words import job_line
from preflight.sizing import size_files

SIZES = (125, 250, 500, 1_000, 2_000)
COLUMNS, LINES = 80, 24
FAULTY_SHARE = 0.05
MOST_GROWTH = 1.5  # of the cost per node, from the smallest fleet to the largest

JOB = {
    "launch.nproc": 8,
    "model.path": "gpt2",
    "train.batch_size": 4,
    "train.seq_len": 1024,
    "train.precision": "bf16-mixed",
}
FAULTS = (
    lambda machine: machine["gpus"].pop(),
    lambda machine: machine["gpus"][3].update(health={"remap_failed": True}),
    lambda machine: machine["gpus"][5].update(health={"ecc_errors": 2}),
    lambda machine: machine["gpus"][0].update(free=2 * GiB),
    lambda machine: machine["driver"].update(version="535.183.01", cuda="12.2"),
    lambda machine: machine["memory"].update(total=960 * GiB),
    lambda machine: machine["limits"].update(locked_memory="64KiB"),
    lambda machine: machine["env"].update(NCCL_SOCKET_IFNAME="eth9"),
    lambda machine: machine.clear(),  # it never arrives
)


def described(number, rng):
    """What always varies does so here too."""
    gpu = {"name": "NVIDIA H100 80GB HBM3", "memory": 81559 * MiB, "capability": "9.0"}
    machine = {
        "hostname": f"gpu{number:04}",
        "cpus": 112,
        "memory": {"total": 1024 * GiB - rng.randrange(64 * MiB), "available": rng.randrange(850, 950) * GiB},
        "shm": {"size": 512 * GiB},
        "gpus": [gpu | {"uuid": f"GPU-{rng.getrandbits(128):032x}"} for _ in range(8)],
        "driver": {"version": "570.86.15", "cuda": "12.8", "libraries": ["libcuda.so.1"]},
        "python": {"version": "3.11"},
        "torch": {"version": "2.8.0", "cuda": "12.8", "archs": ["sm_80", "sm_90"], "nccl": "2.27.3"},
        "extensions": [{"name": "flash_attn", "archs": ["sm_80", "sm_90"]}],
        "network": {"interfaces": ["lo", "ens5", "ib0"], "infiniband": True, "busy_ports": [22]},
        "disks": [{"path": "/", "free": rng.randrange(500, 900) * GiB}],
        "limits": {"open_files": 1048576, "locked_memory": "unlimited"},
        "env": {"NCCL_SOCKET_IFNAME": "ens5"},
    }
    if rng.random() < FAULTY_SHARE:
        rng.choice(FAULTS)(machine)
    return machine


def answers(count):
    """Each node's answer as JSON text, or None."""
    rng, checks = random.Random(0), load_checks()
    spec = JobSpec(read_settings(JOB, Source("job file")), sources=(Source("job file"),))
    sizes = size_files(spec)

    def answer(number, data):
        machine = machine_from(data, "a node")
        report = engine.report_on(engine.Facts(Request(machine="a node"), checks, spec, machine, sizes))
        node = Node(number, machine.hostname, "checked", "", job_line(report.job), machine, report.checks)
        return json.dumps(node_data(node))

    return [answer(number, data) if (data := described(number, rng)) else None for number in range(count)]


def report_text(texts):
    nodes = [
        node_from(number, json.loads(text), None)
        if text
        else Node(number, f"gpu{number:04}", "absent", "did not arrive in 120 s")
        for number, text in enumerate(texts)
    ]
    with patch.dict(os.environ, COLUMNS=str(COLUMNS), LINES=str(LINES)):
        print_fleet(merge(nodes, None, Selection(), strict=False), page := StringIO(), "table")
    return page.getvalue()


def screen_lines(text):
    return sum(max(1, -(-len(line) // COLUMNS)) for line in text.splitlines())


def peak_bytes(texts):
    tracemalloc.start()
    try:
        report_text(texts)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def cpu_seconds(texts):
    started = time.process_time()
    report_text(texts)
    return time.process_time() - started


def main():
    everyone = answers(max(SIZES))
    print(report_text(everyone[:1_000]))
    print("nodes  CPU s  ms/node  peak MiB  KiB/node  lines")
    rows = []
    for count in SIZES:
        texts = everyone[:count]
        seconds, peak = min(cpu_seconds(texts) for _ in range(3)), peak_bytes(texts)
        lines = screen_lines(report_text(texts))
        rows.append((seconds / count, peak / count, lines))
        per_node = f"{1000 * seconds / count:7.2f}  {peak / MiB:8.1f}  {peak / count / 1024:8.1f}"
        print(f"{count:5}  {seconds:5.2f}  {per_node}  {lines:5}")
    times, peaks, heights = zip(*rows, strict=True)
    is_linear = times[-1] <= MOST_GROWTH * times[0] and peaks[-1] <= MOST_GROWTH * peaks[0]
    return int(not is_linear or max(heights) >= LINES)


if __name__ == "__main__":
    sys.exit(main())
