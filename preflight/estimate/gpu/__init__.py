"""The peak memory of one training step."""

from preflight.records.estimate import Estimate
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes


def estimate_step(job: Job, sizes: Sizes) -> Estimate | None:
    """One rank's tensors alone, wherever they live."""
    return None


def estimate_gpu(job: Job, sizes: Sizes, machine: Machine) -> Estimate | None:
    """The step, with the CUDA context, NCCL and allocator slack."""
    return None


def estimate_checkpoint(job: Job, sizes: Sizes) -> Estimate | None:
    """One saved checkpoint, optimizer state included."""
    return None
