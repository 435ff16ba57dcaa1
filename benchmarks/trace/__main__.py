"""Compares `preflight --trace` with real CPU steps, and measures what tracing an 8B decoder takes.

    python -m benchmarks.trace

Exits 1 if an estimate is more than 10% off, or the trace takes 1 GiB of RAM.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.trace.real import CASES, job_of, real_peak
from preflight.estimate.names import CPU_STEP

ROOT = Path(__file__).parents[2]
MiB = 2**20

DECODER_8B = {  # the dimensions of Llama 3.1 8B
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}


def estimates(job, *flags):
    settings = [f"--set={key}={json.dumps(value)}" for key, value in job.items()]
    command = [sys.executable, "-m", "preflight", "--format=json", *settings, *flags]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, cwd=ROOT).stdout)
    if "not traced" in json.dumps(report["checks"]):
        sys.exit(next(check["summary"] for check in report["checks"] if check["id"] == "job.config"))
    return report["estimates"]


def trace_decoder():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(DECODER_8B))
        job = {"model.path": folder, "train.batch_size": 1, "train.seq_len": 8192, "train.precision": "bf16-true"}
        started = time.monotonic()
        traced = estimates(job, "--trace")["gpu"]["allocated"]
        seconds, formula = time.monotonic() - started, estimates(job)["gpu"]["allocated"]
    ram = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"8B decoder, 1 × 8192 tokens: {ram // MiB} MiB of RAM (peak RSS), {seconds:.0f} s")
    print(f"its GPU peak: {traced // MiB} MiB traced, {formula // MiB} MiB by formula\n")
    return ram


def main():
    missed = trace_decoder() >= 1024 * MiB
    print("| Model | Batch | Traced MiB | Real MiB | Error |\n" + "|---" * 5 + "|")
    for name, (shape, batch_size) in CASES.items():
        traced, real = estimates(job_of(name), "--trace")["host"]["terms"][CPU_STEP], real_peak(name)
        missed |= abs(traced / real - 1) > 0.1
        batch = " × ".join(map(str, (batch_size, *shape)))
        print(f"| {name} | {batch} | {traced / MiB:.1f} | {real / MiB:.1f} | {traced / real - 1:+.1%} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
