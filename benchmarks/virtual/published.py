"""`preflight measure --gpu` against peaks that fms-acceleration published: python -m benchmarks.virtual.published

It takes the runs of models up to 7B with four samples a step. Their script is replaced by workloads/finetune.py, and
their libraries by the installed ones, which must include a CUDA build of torch, transformers, peft and bitsandbytes.
"""

import tempfile

from benchmarks.virtual.runs import PUBLISHED, allocated_peak, finetune_command, summarise
from preflight.records.units import GiB


def chosen_runs():
    """Yield each model's name, its job and its published peak."""
    source = next(source for source in PUBLISHED["sources"] if source["source"].endswith("a100_80gb.csv"))
    for run in source["runs"]:
        job = source["job"] | run["job"]
        if "peak" in run and "70b" not in run["model"] and job["launch.nproc"] * job["train.batch_size"] == 4:
            yield run["model"], job, run["peak"]


def main():
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        for model, job, real in chosen_runs():
            peak = allocated_peak("A100-80GB", finetune_command(folder, model, job), folder)
            errors.append(100 * (peak / real - 1))
            setup = f"{model}, {job['model.method']} on {job['launch.nproc']}"
            print(f"{errors[-1]:+6.1f}%  {peak / GiB:5.2f} GiB against {real / GiB:5.2f}  {setup}", flush=True)
    summarise(errors)


if __name__ == "__main__":
    main()
