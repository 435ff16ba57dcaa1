"""The predicted time of a step, against published runs: python -m benchmarks.step_time [ID_PART]

Each script imitates its source's run on the virtual GPU. Runs marked `fitted` were in view when the constants were set.
The last group has no true time: it holds the formulas against the recorded step. Needs timm, transformers and PEFT.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import preflight
from benchmarks.virtual.runs import PUBLISHED, environment, summarise, write_config

HERE = Path(__file__).parent
RUNS = json.loads((HERE / "runs.json").read_text())


def predicted_step(run, folder):
    """Return the `step` of the report on this run."""
    words = run["command"].split()
    if model := run.get("model"):
        write_config(Path(folder, model), PUBLISHED["models"][model])
        words.insert(1, str(Path(folder, model)))
    launcher = ["torchrun", f"--nproc_per_node={run['gpus']}"] if run["gpus"] > 1 else ["python"]
    options = ["--format=json", "--steps=3", "--no-cycle", f"--gpu={run['gpu']}:{run['gpus']}"]
    command = [sys.executable, "-m", "preflight", "measure", *options, "--", *launcher, *words]
    done = subprocess.run(command, cwd=HERE / "workloads", env=environment(folder), capture_output=True)
    return json.loads(done.stdout)["time"]["step"]


def against_published(runs, folder):
    errors, inside, beaten = [], 0, 0
    for run in runs:
        step, true = predicted_step(run, folder), run["seconds"]
        errors.append(100 * (step["expected"] / true - 1))
        inside += step["low"] <= true <= step["high"]
        beaten += true < step["least"]
        print(f"{run['id']:32} {run['gpu']:10} {errors[-1]:+4.0f}%", flush=True)
    summarise(errors)
    print(f"{inside} in range, {beaten} faster than `least`")


def against_recorded(runs, folder):
    errors = []
    for run in runs:
        recorded = predicted_step(run, folder)["expected"]
        job = run["job"] | {"model.path": str(Path(folder, run["model"]))}
        derived = preflight.run_checks(set=job, gpu=run["gpu"], quiet=True).time.step.expected
        errors.append(100 * (derived / recorded - 1))
        print(f"{run['id']:32} {run['gpu']:10} {errors[-1]:+4.0f}%", flush=True)
    summarise(errors)


def main(part=""):
    scorers = {"fitted": against_published, "unseen": against_published, "formulas": against_recorded}
    with tempfile.TemporaryDirectory() as folder:
        for group, score in scorers.items():
            if runs := [run for run in RUNS[group] if part in run["id"]]:
                print(group)
                score(runs, folder)


if __name__ == "__main__":
    main(*sys.argv[1:2])
