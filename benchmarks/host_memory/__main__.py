"""Launches each case with torchrun, and compares its peak with the estimate from the files alone.

    python -m benchmarks.host_memory [PART_OF_A_NAME ...]

It needs Linux, 6 GiB of free RAM and the `dev` extra.
"""

import json
import sys
import tempfile
from pathlib import Path

import preflight
from benchmarks.host_memory.files import EXAMPLES, WIDTH, written
from benchmarks.host_memory.peak import measure_peak, torchrun
from preflight.records.units import MiB

MOST_ERROR, MOST_ERROR_FOR_OBJECTS = 0.10, 0.20
PATH_KEYS = ("dataset.path", "model.path", "model.checkpoint")

TOKENS = {"train.seq_len": 256}
SPAWN = {"loader.start_method": "spawn"}
CHECKPOINT = {"model.path": "vit", "model.checkpoint": "vit.pt", "train.batch_size": 2}
HEAD_ONLY = {"model.trainable_params": 12 * WIDTH + 10}


def cached(path, ranks, workers, more=()):
    job = {"dataset.path": path, "dataset.cache": "ram", "train.batch_size": 64}
    return job | {"launch.nproc": ranks, "loader.num_workers": workers} | dict(more)


CASES = {
    "array, 1 rank": cached("array.npy", 1, 0),
    "array, 6 ranks × 2 forked": cached("array.npy", 6, 2),
    "array, 2 ranks × 2 spawned": cached("array.npy", 2, 2, SPAWN),
    "images, 3 ranks × 2 forked": cached("images", 3, 2),
    "images as float32, 2 ranks": cached("images", 2, 0, {"dataset.dtype": "float32"}),
    "images, 1 rank × 2 spawned": cached("images", 1, 2, SPAWN),
    "JSONL text, 4 ranks": cached("text.jsonl", 4, 0),
    "JSONL text, 1 rank × 4 forked": cached("text.jsonl", 1, 4),
    "JSONL text, 6 ranks × 2 forked": cached("text.jsonl", 6, 2),
    "JSONL text, 2 ranks × 2 spawned": cached("text.jsonl", 2, 2, SPAWN),
    "JSONL tokens, 2 ranks × 2 forked": cached("tokens.jsonl", 2, 2, TOKENS),
    "JSONL tokens, 1 rank × 2 spawned": cached("tokens.jsonl", 1, 2, TOKENS | SPAWN),
    "JSON text, 2 ranks": cached("text.json", 2, 0),
    "checkpoint, head trained, 4 ranks": CHECKPOINT | HEAD_ONLY | {"launch.nproc": 4},
    "checkpoint mapped, head trained, 2 ranks": CHECKPOINT | HEAD_ONLY | {"launch.nproc": 2, "model.load": "mmap"},
    "checkpoint, all trained, 2 ranks": CHECKPOINT | {"launch.nproc": 2},
}


def compare(name, job, folder):
    job = job | {"launch.device": "cpu"} | {key: written(folder, job[key]) for key in PATH_KEYS if key in job}
    (file := folder / "job.json").write_text(json.dumps(job))
    estimate = preflight.run_checks(file, quiet=True).estimates.host
    command = torchrun(job["launch.nproc"], "--module", "benchmarks.host_memory.workload", file)
    peak = measure_peak(command, cwd=EXAMPLES.parent).total
    error = estimate.expected / peak - 1
    is_met = abs(error) <= (MOST_ERROR_FOR_OBJECTS if "JSON" in name else MOST_ERROR)
    is_met &= estimate.low <= peak <= estimate.high
    sizes = " | ".join(f"{size / MiB:,.0f}" for size in (peak, estimate.expected, estimate.low, estimate.high))
    print(f"| {name} | {sizes} | {error:+.1%}{'' if is_met else ', missed'} |", flush=True)
    return is_met


def main(parts):
    print("| Case | Measured MiB | Expected | Low | High | Error |\n|---|--:|--:|--:|--:|--:|")
    chosen = {name: job for name, job in CASES.items() if not parts or any(part in name for part in parts)}
    with tempfile.TemporaryDirectory() as folder:
        return sum(not compare(name, job, Path(folder)) for name, job in chosen.items())


if __name__ == "__main__":
    sys.exit(1 if main(sys.argv[1:]) else 0)
