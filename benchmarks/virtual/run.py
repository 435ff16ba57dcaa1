"""Run a Python script to its end on the virtual GPU, as rank 0, and print its peaks as one line of JSON.

    python benchmarks/virtual/run.py [--gpu H100:8] [--steps 3] script.py [ARGUMENT...]

It needs a CUDA build of torch. Unlike `preflight measure` it follows no launcher and guards neither RAM nor files.
"""

import argparse
import json
import os
import resource
import runpy
import subprocess
import sys
import tempfile

from preflight.measure import virtual
from preflight.records.cards import parse_choice


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", default="H100", help="NAME[:N]; N is also the world size")
    parser.add_argument("--steps", type=int, default=3, help="stop after this many optimizer steps")
    parser.add_argument("script", nargs=argparse.REMAINDER)
    return parser.parse_args()


def launch(options):
    card, count = parse_choice(options.gpu)
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    ranks |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | virtual.environment(virtual.gpus_of(card, count or 1), folder) | (ranks if count else {})
        code = subprocess.run([sys.executable, *sys.argv], env=env).returncode
        for fault in virtual.faults(folder):
            print(fault, file=sys.stderr)
    return code


def run(options):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from preflight.measure.virtual.agent import device, groups, peak

    steps = 0

    def finish():
        usage = resource.getrusage(resource.RUSAGE_SELF)
        cost = {"steps": steps, "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1), "rss": usage.ru_maxrss * 1024}
        print(json.dumps({**(peak.report() or {}), **device.report(), **cost}), flush=True)
        os._exit(0)

    def count_step(*_):
        nonlocal steps
        steps += 1
        if steps == options.steps:
            finish()

    device.install()
    groups.install(lambda *_: None)
    peak.install()
    register_optimizer_step_post_hook(count_step)
    sys.argv = options.script
    sys.path[0] = os.path.dirname(os.path.abspath(options.script[0]))
    runpy.run_path(options.script[0], run_name="__main__")
    finish()


if __name__ == "__main__":
    sys.exit(run(parse()) if "PREFLIGHT_GPUS" in os.environ else launch(parse()))
