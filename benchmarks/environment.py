"""What reading a Python environment costs: `python -m benchmarks.environment [PYTHON]`. Linux only."""

import os
import statistics
import sys
import time
from collections import Counter

from preflight.machine.software import probe_software
from preflight.machine.system_files import read_table
from preflight.machine.target import Target
from preflight.records.spec import JobSpec
from preflight.records.units import size_text

RUNS = 9


def main() -> None:
    target = Target(JobSpec(), dict(os.environ), sys.argv[1] if sys.argv[1:] else sys.executable)
    seconds = []
    for _ in range(RUNS):
        start = time.process_time()
        python, torch, extensions, _ = probe_software(target)
        seconds.append(time.process_time() - start)
    before, events = read_table("/proc/self/io"), Counter()
    sys.addaudithook(
        lambda event, arguments: events.update([event] if arguments and isinstance(arguments[0], str) else [])
    )
    probe_software(target)
    files, folders = events["open"], events["os.scandir"]
    read = read_table("/proc/self/io")["rchar"] - before["rchar"]
    print(f"Python {python.version}, torch {torch.version}, extensions {[one.name for one in extensions or ()]}")
    print(f"CPU: {seconds[0] * 1000:.0f} ms at first, a median of {statistics.median(seconds) * 1000:.0f} ms")
    print(f"{files} files opened, {folders} folders listed, {size_text(read)} read")


if __name__ == "__main__":
    main()
