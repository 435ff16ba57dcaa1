"""What a full check costs, beside the imports that it cannot avoid and beside other tools.

    python -m benchmarks.speed [--python CUDA_ENV/bin/python] [--rival ENV/bin/torch-preflight]

Run it on an idle machine, with an interpreter that has preflight installed by a plain `pip install .`, and
that has torch unless `--python` is given.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.stubs import nvml

IMPORTS = "import psutil, pynvml, rich.console, rich.table, yaml"
MORE_PACKAGES = 300
JOB = """\
launch: {nproc: 4}
model: {path: meta-llama/Llama-3.1-8B, load: direct}
train: {batch_size: 1, seq_len: 4096, precision: bf16-mixed, strategy: fsdp, activation_checkpointing: true}
loader: {num_workers: 0}
"""
RIVAL_JOB = "--params 8B --gpu a100-80gb --batch-size 1 --seq-len 4096 --world-size 4 --sharding zero-3 --checkpointing"


def commands(options: argparse.Namespace) -> dict[str, list[str]]:
    imports = [sys.executable, "-c", IMPORTS]
    check = [str(Path(sys.executable).with_name("preflight")), "--config", "job.yaml"]
    check += ["--python", options.python] if options.python else []
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    table = {
        "the imports": imports,
        "a full check": check,
        "searching for fixes": [*check, "--set", "train.strategy=ddp", "--set", "train.batch_size=16"],
        "on one core": [*one_core, *check],
        f"{MORE_PACKAGES} more packages": ["env", "PYTHONPATH=site-packages", *check],
    }
    if options.rival:
        table["torch-preflight estimate"] = [options.rival, "estimate", *RIVAL_JOB.split()]
    table["torch.utils.collect_env"] = [options.python or sys.executable, "-m", "torch.utils.collect_env"]
    return table


def write_packages(folder: Path) -> None:
    """Make up installed packages, of which one in five has a binary."""
    for number in range(MORE_PACKAGES):
        name, is_pure = f"package{number}", number % 5
        files = {
            f"{name}/__init__.py": "",
            f"{name}/inner/__init__.py": "",
            f"{name}-1.0.dist-info/METADATA": f"Name: {name}\nVersion: 1.0\n",
            f"{name}-1.0.dist-info/WHEEL": f"Tag: {'py3-none-any' if is_pure else 'cp311-abi3-linux_x86_64'}\n",
        }
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        if not is_pure:
            shutil.copy(psutil._psplatform.cext.__file__, folder / name / "native.abi3.so")


def run(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak MiB resident in its largest process."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, int("job.yaml" in command)):  # a check may fail the job on this machine
        sys.exit(f"exit code {process.returncode}: {' '.join(command)}")
    return seconds, usage.ru_maxrss / 1024


def file_traffic(command: list[str]) -> str:
    """Files opened, other calls on paths, and bytes read, by all of its processes."""
    if not shutil.which("strace"):
        return "(install strace for file counts)"
    with tempfile.TemporaryDirectory() as folder:
        traced = ["strace", "-ff", "-s0", "-e", "trace=%file,read,pread64", "-o", f"{folder}/calls", *command]
        subprocess.run(traced, capture_output=True)
        calls = "".join(path.read_text(errors="replace") for path in Path(folder).iterdir())
    opened = len(re.findall(r"^open.*= \d+$", calls, re.M))
    lookups = len(re.findall(r'^\w+\((AT_FDCWD, )?"[^"]', calls, re.M)) - opened
    read = sum(map(int, re.findall(r"^p?read.*= (\d+)$", calls, re.M)))
    return f"{opened:>7}{lookups:>9}{read / 2**20:>10.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", type=os.path.abspath, help="an environment with a CUDA build of torch")
    parser.add_argument("--rival", type=os.path.abspath, help="the torch-preflight command")
    parser.add_argument("--runs", type=int, default=21)
    options = parser.parse_args()
    table = commands(options)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(nvml.environment(nvml.build(folder), gpus=8))
        os.chdir(folder)
        Path("job.yaml").write_text(JOB)
        write_packages(Path("site-packages"))
        rounds = [{name: run(command) for name, command in table.items()} for _ in range(options.runs + 1)][1:]
        seconds = {name: statistics.median(one[name][0] for one in rounds) for name in table}
        print(f"{'':<32}{'ms':>6}{'ratio':>7}{'MiB':>6}{'opened':>7}{'lookups':>9}{'MiB read':>10}")
        for name, command in table.items():
            ratio, peak = seconds[name] / seconds["the imports"], max(one[name][1] for one in rounds)
            print(f"{name:<32}{seconds[name] * 1000:>6.0f}{ratio:>7.2f}{peak:>6.0f}{file_traffic(command)}")


if __name__ == "__main__":
    main()
