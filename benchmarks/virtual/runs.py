"""What the benchmarks of the virtual GPU share: commands for `preflight measure`, and their models."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
WORKLOADS = HERE / "workloads"
PUBLISHED = json.loads((HERE.parent / "gpu_memory" / "published.json").read_text())


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def finetune_command(models, name, job):
    """Return the launch command of this job, on a checkpoint of zeros under `models`."""
    folder = Path(models, name)
    if not folder.exists():
        write_config(folder, PUBLISHED["models"][name])
        subprocess.run([sys.executable, "-m", "benchmarks.virtual.blank", folder], cwd=HERE.parents[1], check=True)
    ranks = job["launch.nproc"]
    launcher = ["torchrun", f"--nproc_per_node={ranks}"] if ranks > 1 else ["python"]
    return [*launcher, "finetune.py", str(folder), json.dumps(job)]


def measure_command(gpu, command, *options):
    return [sys.executable, "-m", "preflight", "measure", "--format=json", f"--gpu={gpu}", *options, "--", *command]


def environment(cache):
    """The launch commands name `python` and `torchrun`. The user's remembered measurements are left alone."""
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    offline = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
    return os.environ | offline | {"PATH": path, "XDG_CACHE_HOME": str(cache)}


def allocated_peak(gpu, command, cache):
    """Run `preflight measure`, and return its peak."""
    done = subprocess.run(measure_command(gpu, command), cwd=WORKLOADS, env=environment(cache), stdout=subprocess.PIPE)
    return peak_in(done.stdout)


def peak_in(output):
    """Return the allocated peak of this JSON report. Exits unless the script ran its steps."""
    report = json.loads(output)
    script = next(check for check in report["checks"] if check["id"] == "job.script")
    estimate = report["estimates"]["gpu"]
    if not estimate or not estimate["measured"] or script["status"] != "pass":
        problems = [check for check in report["checks"] if check["status"] in ("warn", "fail")]
        sys.exit(json.dumps(problems, indent=1))
    return estimate["allocated"]


def summarise(errors):
    """Print the median and the 90th percentile of these errors in percent, and return them."""
    sizes = sorted(map(abs, errors))
    median, p90 = statistics.median(sizes), sizes[int(0.9 * len(sizes))]
    print(f"{len(sizes)} runs: median error {median:.2f}%, p90 {p90:.1f}%, worst {sizes[-1]:.1f}%")
    return median, p90
