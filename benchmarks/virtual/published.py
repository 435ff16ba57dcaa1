"""`preflight measure --gpu` against peaks that fms-acceleration published: python -m benchmarks.virtual.published

It takes the runs of models up to 7B with four samples a step. Their script is replaced by workloads/finetune.py, and
their libraries by the installed ones, which must include a CUDA build of torch, transformers, peft and bitsandbytes.
"""

import tempfile

from benchmarks.virtual.runs import PUBLISHED, allocated_peak, finetune_command, summarise
from preflight.records.units import GiB


def is_chosen(run):
    if run["source"] != "fms-acceleration" or not run.get("allocated_peak") or "70b" in run["model"]:
        return False
    return run["job"]["launch.nproc"] * run["job"]["train.batch_size"] == 4


def main():
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        for run in filter(is_chosen, PUBLISHED["runs"]):
            job, real = run["job"], run["allocated_peak"]
            peak = allocated_peak("A100-80GB", finetune_command(folder, run["model"], job), folder)
            errors.append(100 * (peak / real - 1))
            setup = f"{run['model']}, {job['model.method']} on {job['launch.nproc']}"
            print(f"{errors[-1]:+6.1f}%  {peak / GiB:5.2f} GiB against {real / GiB:5.2f}  {setup}", flush=True)
    summarise(errors)


if __name__ == "__main__":
    main()
