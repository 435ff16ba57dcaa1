"""`preflight measure --gpu H100` against the same scripts on a real H100: python -m benchmarks.virtual.h100 [WORD]

It needs a CUDA build of torch, torchvision, timm, transformers, peft and diffusers. WORD picks the runs whose command
holds it. Exits 1 if the median error is above 0.5% or the 90th percentile above 4%.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.virtual.runs import HERE, allocated_peak, summarise, write_config


def main(word=""):
    real, errors = json.loads((HERE / "h100.json").read_text()), []
    with tempfile.TemporaryDirectory() as folder:
        for name, config in real["models"].items():
            write_config(Path(folder, name), config)
        for run in real["runs"]:
            if word in run["command"]:
                command = [part.format(models=folder) for part in run["command"].split()]
                errors.append(100 * (allocated_peak("H100", command, folder) / run["allocated"] - 1))
                print(f"{errors[-1]:+6.2f}%  {run['command']}", flush=True)
    median, p90 = summarise(errors)
    return median > 0.5 or p90 > 4


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
