"""Compares what `preflight measure` predicts from two ranks with real gloo runs.

    python -m benchmarks.measure [--ranks 2 4 6] [NAME...]

Exits 1 if a prediction misses its target, or a real peak lies outside the predicted range.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.host_memory.peak import measure_peak, torchrun

HERE = Path(__file__).parent
MiB = 2**20

CASES = {  # the script with its arguments, and the error allowed
    "array": (["ddp.py", "array"], 0.1),
    "objects": (["ddp.py", "objects"], 0.2),
    "model": (["ddp.py", "model"], 0.1),
    "trainer": (["trainer.py"], 0.1),
}


def predict(command):
    preflight = [sys.executable, "-m", "preflight", "measure", "--format=json", "--", *command]
    done = subprocess.run(preflight, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    estimates = json.loads(done.stdout)["estimates"]
    if estimates["host"]["high"] is None:
        sys.exit(f"the measurement is only a lower bound:\n{done.stderr}{done.stdout}")
    return estimates["host"], estimates["shm"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 6])
    options = parser.parse_args()
    print("| Script | Ranks | Predicted MiB | Range | Real MiB | Error | shm: predicted / real |\n" + "|---" * 7 + "|")
    missed = False
    for name in options.names or CASES:
        (script, *arguments), allowed = CASES[name]
        for ranks in options.ranks:
            command = torchrun(ranks, HERE / script, *arguments)
            (host, shm), real = predict(command), measure_peak(command)
            error = host["expected"] / real.total - 1
            missed |= abs(error) > allowed or not host["low"] <= real.total <= host["high"]
            low, expected, high = (host[bound] // MiB for bound in ("low", "expected", "high"))
            print(
                f"| {name} | {ranks} | {expected} | {low}–{high} | {real.total // MiB} | {error:+.1%} "
                f"| {shm['expected'] // MiB} / {real.shm // MiB} |",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
