"""What reading a Python environment costs: `python -m benchmarks.environment [PYTHON [PACKAGE...]]`. Linux only.

The packages are those that the job's script would import.
"""

import os
import statistics
import sys
import time
from collections import Counter

from preflight.machine.software import probe_software
from preflight.machine.system_files import read_table
from preflight.machine.target import Target
from preflight.records.script import ScriptFacts
from preflight.records.spec import JobSpec
from preflight.records.units import size_text

RUNS = 9


def main() -> None:
    python, *imported = sys.argv[1:] or [sys.executable]
    spec = JobSpec(script=ScriptFacts(tuple(imported))) if imported else JobSpec()
    target = Target(spec, dict(os.environ), python)
    seconds = []
    for _ in range(RUNS):
        start = time.process_time()
        machine = probe_software(target)
        seconds.append(time.process_time() - start)
    before, events = read_table("/proc/self/io"), Counter()
    sys.addaudithook(
        lambda event, arguments: events.update([event] if arguments and isinstance(arguments[0], str) else [])
    )
    probe_software(target)
    files, folders = events["open"], events["os.scandir"]
    read = read_table("/proc/self/io")["rchar"] - before["rchar"]
    print(f"Python {machine.python.version}, torch {machine.torch.version}, {len(machine.packages or ())} packages")
    print(f"CPU: {seconds[0] * 1000:.0f} ms at first, a median of {statistics.median(seconds) * 1000:.0f} ms")
    print(f"{files} files opened, {folders} folders listed, {size_text(read)} read")


if __name__ == "__main__":
    main()
