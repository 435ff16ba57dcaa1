"""Time and memory of `preflight explain` on large logs of several kinds, each with a crash at its end.

python benchmarks/explain_log.py [MEGABYTES] [KIND...]
"""

import json
import os
import random
import string
import subprocess
import sys

CRASH = b"\nE0312 10:00:00.0 7 api.py:869] failed (exitcode: -11) local_rank: 1 (pid: 8) of binary: python\n"
HANDLED = """\
Traceback (most recent call last):
  File "/src/data.py", line 7, in fetch
    image = read(path)
OSError: image {number} is truncated
"""
SAMPLE_BYTES = 4_000_000  # far more than explain holds at once, so repeating it gains nothing

draw = random.Random(0)


def step(number):
    return f"[rank{number % 8}]: INFO step {number} | loss {draw.random():.4f} | lr 3.0e-04 | val_error 0.{number}\n"


def noise(number):
    return " ".join("".join(draw.choices(string.ascii_letters, k=draw.randint(2, 9))) for _ in range(14)) + "\n"


KINDS = {
    "steps": lambda number: step(number).encode(),
    "bars": lambda number: (
        f"\r\x1b[32m{number % 100}%|{'█' * (number % 9)}| {number}/9999 [00:01<00:09]\x1b[0m".encode()
    ),
    "one-line": lambda number: b"0.123, " * 100,
    "one-text": lambda number: noise(number).replace("\n", " ").encode(),
    "errors": lambda number: (step(number) if number % 10 else HANDLED.format(number=number)).encode(),
    "noise": lambda number: noise(number).encode(),
    "binary": lambda number: draw.randbytes(1000),
}


def measure(kind, size):
    sample, number = bytearray(b"start\n"), 0
    while len(sample) < min(size, SAMPLE_BYTES):
        sample += KINDS[kind](number)
        number += 1
    command = [sys.executable, "-m", "preflight", "explain", "--format", "json"]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with child.stdin as log:
        for _ in range(round(size / len(sample)) or 1):
            log.write(sample)
        log.write(CRASH)
    causes = json.load(child.stdout)["causes"]
    usage = os.wait4(child.pid, 0)[2]
    seconds = usage.ru_utime + usage.ru_stime
    print(
        f"{kind:<9}{size / 1e6:>7g} MB {seconds:>6.1f} s of CPU {usage.ru_maxrss / 1024:>4.0f} MiB  {causes[0]['id']}"
    )


if __name__ == "__main__":
    megabytes, *kinds = sys.argv[1:] or ["1000"]
    measure("steps", 1000)
    for kind in kinds or KINDS:
        measure(kind, float(megabytes) * 1e6)
