"""What ten times the dataset costs a whole check: at most 3 × the time, and no more memory.

    python benchmarks/dataset_scaling.py [--folder DIR]

It needs Pillow and 5.5 GB of disk, and deletes what it wrote.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

RUNS = 5
MOST_TIME = 3.0
MOST_MEMORY = 1.03  # runs of the same check differ by this much


def write_images(folder, count, classes):
    """Hard links to 1,000 hidden JPEGs, which list like files of their own and are far quicker to write and delete."""
    from PIL import Image

    chance, images, decoded = random.Random(0), [], 0
    for number in range(1000):
        image = Image.new("RGB", (chance.randint(64, 400), chance.randint(64, 400)))
        image.save(path := folder / f".{number}.jpg")
        images.append((path, image.width * image.height * 3))
    for number in range(classes):
        (folder / f"class-{number}").mkdir()
    for number in range(count):
        path, size = chance.choice(images)
        os.link(path, folder / f"class-{number % classes}" / f"{number}.jpg")
        decoded += size
    return decoded


def write_jsonl(folder, size):
    chance = random.Random(0)
    lines = [json.dumps({"id": number, "text": "word " * chance.randint(20, 400)}) + "\n" for number in range(5000)]
    with (folder / "train.jsonl").open("w") as file:
        while file.tell() < size:
            file.write("".join(chance.sample(lines, len(lines))))


def elsewhere(call, *arguments):
    """In another process. A check's peak RSS starts at our own, so we stay small."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(call, *arguments).result()


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    mib: float  # peak RSS
    cache: int


def check(folder):
    job = [f"--set={setting}" for setting in (f"dataset.path={folder}", "dataset.cache=ram", "launch.device=cpu")]
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "preflight", *job, "--format=json"], stdout=subprocess.PIPE) as run:
        host = json.load(run.stdout)["estimates"]["host"]
        seconds, usage = time.perf_counter() - started, os.wait4(run.pid, 0)[2]
    if host["high"] is None:
        print("a check ran out of time before it had counted all files, so these figures flatter it")
    cache = host["terms"].get("dataset cache", 0)
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, cache)


CASES = {
    "images, one folder": (partial(write_images, classes=1), 30_000),
    "images, 1,000 folders": (partial(write_images, classes=1000), 30_000),
    "bytes of JSONL": (write_jsonl, 500_000_000),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="where to write the data")
    parent, is_met = parser.parse_args().folder, True
    for name, (write, amount) in CASES.items():
        with tempfile.TemporaryDirectory(dir=parent) as tenth, tempfile.TemporaryDirectory(dir=parent) as whole:
            truths = elsewhere(write, Path(tenth), amount), elsewhere(write, Path(whole), 10 * amount)
            runs = [(check(tenth), check(whole)) for _ in range(RUNS)]  # in turns, so that both meet the same load
            for folder in (tenth, whole):
                elsewhere(shutil.rmtree, folder)
        small, large = (Run(*map(statistics.median, zip(*side, strict=True))) for side in zip(*runs, strict=True))
        for count, run, truth in ((amount, small, truths[0]), (10 * amount, large, truths[1])):
            error = f"  size off by {run.cache / truth - 1:+.1%}" if truth else ""
            times = f"{run.seconds:5.2f} s  {run.cpu_seconds:5.2f} s of CPU"
            print(f"{count:>14,} {name:22} {times}  {run.mib:5.1f} MiB{error}")
        slower, busier, larger = (new / old for old, new in zip(small[:3], large[:3], strict=True))
        print(f"{'ratio':>37} {slower:5.2f} ×  {busier:5.2f} ×         {larger:5.2f} ×", flush=True)
        is_met &= slower <= MOST_TIME and larger <= MOST_MEMORY
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
