"""What a GPU holds besides the step's tensors."""

from dataclasses import replace

from preflight.estimate.gpu.step import estimate_step
from preflight.estimate.parameters import parameters
from preflight.records.estimate import Estimate
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes


def estimate_gpu(job: Job, sizes: Sizes, machine: Machine) -> Estimate | None:
    """The step, with the CUDA context, NCCL and allocator slack."""
    step = estimate_step(job, sizes)
    return step and replace(step, allocated=step.expected, parameters=parameters(job, sizes))
