"""The formulas against real libraries on the virtual GPU: python -m benchmarks.gpu_memory.sweep [--measure] [PART]

The peaks are stored in sweep.json. `--measure` takes them again, and needs a CUDA build of torch with transformers,
peft, trl, bitsandbytes and deepspeed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_memory.cases import CASES
from benchmarks.gpu_memory.estimates import on_gpu, spread, tensor_bounds
from preflight.records.cards import find_card
from preflight.records.units import GiB
from preflight.runner import virtual_gpu

STORE = Path(__file__).with_name("sweep.json")
CARD = find_card("H200")  # so that every run has room
PACKAGES = {
    "transformers": "5.27.1",
    "bitsandbytes": "0.50.2",
}  # with torch 2.14.1, peft 0.22, trl 1.20, deepspeed 0.20


def measure(cases):
    """Yield each case with torch's peaks, or with None where it did not run."""
    command = [sys.executable, "-m", "benchmarks.gpu_memory.virtual_steps"]
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | virtual_gpu.environment(virtual_gpu.gpus_of(CARD, 1), folder)
        env |= {"TMPDIR": folder, "HF_HUB_OFFLINE": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2], **pipes) as child:
            json.dump([{"config": case.config, "job": case.job} for case in cases], child.stdin)
            child.stdin.close()
            yield from zip(cases, map(json.loads, child.stdout), strict=True)


def stored():
    """Return the peaks of each case by its name."""
    return json.loads(STORE.read_text())


def store(case, peaks):
    known = stored() | {case.name: peaks}
    lines = [f"{json.dumps(one.name)}: {json.dumps(known[one.name])}" for one in CASES if known.get(one.name)]
    scratch = STORE.with_suffix(".tmp")
    scratch.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    scratch.replace(STORE)


def compare(cases):
    """Yield each measured case with our estimate and torch's allocated peak."""
    peaks = stored()
    for case in cases:
        if case.name in peaks:
            yield case, on_gpu(case.config, case.job, CARD, packages=PACKAGES), peaks[case.name]["allocated"]


def is_inside(estimate, peak):
    low, high = tensor_bounds(estimate)
    return low <= peak <= high


def report(title, cases):
    errors, outside = [], 0
    for case, estimate, peak in compare(cases):
        errors.append(100 * (estimate.allocated / peak - 1))
        outside += not is_inside(estimate, peak)
        low, high = (bound / peak for bound in tensor_bounds(estimate))
        note = "" if is_inside(estimate, peak) else "  OUTSIDE"
        print(
            f"{case.name:66}{peak / GiB:6.1f} GiB {errors[-1]:+6.1f}%  {low:.2f} to {high:.2f}  {estimate.phase}{note}"
        )
    if errors:
        print(f"{title}: {spread(errors)}; {outside} outside their range\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--measure", action="store_true")
    parser.add_argument("part", nargs="?", default="", help="only the cases whose name holds this")
    options = parser.parse_args()
    cases = [case for case in CASES if options.part in case.name]
    for case, peaks in measure(cases) if options.measure else ():
        store(case, peaks)
    report("tuned on", [case for case in cases if not case.is_held_out])
    report("held out", [case for case in cases if case.is_held_out])


if __name__ == "__main__":
    main()
