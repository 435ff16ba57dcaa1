"""The CPU time of a rehearsal, against that of `--no-cycle`: python -m benchmarks.rehearsal [NAME...]

Exits 1 if the median ratio is above 2.5.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.virtual.cost import cost_of

TARGET = 2.5
EXAMPLES, JOBS = Path(__file__).parents[2] / "examples", Path(__file__).with_name("jobs.py")
COMMANDS = {
    "pretrain": [sys.executable, EXAMPLES / "pretrain.py", "--evaluation-rows=8"],
    "gan": [sys.executable, EXAMPLES / "upscaler.py", "--batch-size=8"],
    "epochs": [sys.executable, JOBS, "epochs"],
    "lightning": [sys.executable, JOBS, "lightning"],
    "trainer": [sys.executable, JOBS, "trainer"],
    "accelerate": [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=4", JOBS, "accelerate"],
}


def measure(command, option):
    """Return the CPU seconds, and the measurement."""
    with tempfile.TemporaryDirectory() as cache:
        options = ["-q", "--format=json", "--gpu=A100:4", option]
        seconds, _, output = cost_of([sys.executable, "-m", "preflight", "measure", *options, "--", *command], cache)
    return seconds, json.loads(output)["measurement"]


def main():
    print("| Job | Steps | Real steps | `--no-cycle`, s | Rehearsal, s | Ratio |\n" + "|---" * 6 + "|")
    ratios = []
    for name in sys.argv[1:] or COMMANDS:
        (quick, _), (whole, measured) = measure(COMMANDS[name], "--no-cycle"), measure(COMMANDS[name], "--cycle")
        if "steps" not in measured.get("rehearsal", {}):
            sys.exit(f"{name} was not rehearsed to its end: {measured['outcome']}")
        ratios.append(whole / quick)
        steps = f"{measured['rehearsal']['steps']:,} | {measured['outcome']['steps']}"
        print(f"| {name} | {steps} | {quick:.1f} | {whole:.1f} | {ratios[-1]:.2f} |", flush=True)
    print(f"median {statistics.median(ratios):.2f} (target {TARGET})")
    return statistics.median(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
