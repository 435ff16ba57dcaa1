"""Pure arithmetic: named terms per phase, and the peak is the largest phase."""

from preflight.estimate.doubt import bounded
from preflight.estimate.gpu import estimate_checkpoint, estimate_gpu
from preflight.estimate.host import estimate_host
from preflight.estimate.shm import estimate_shm
from preflight.records.estimate import Estimates
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes


def estimate(job: Job, sizes: Sizes, machine: Machine) -> Estimates:
    if not job.is_described:
        return Estimates()
    wants_gpu = job.launch.device != "cpu"  # `auto` without a GPU still learns which card it would need
    gpus = len(machine.visible_gpus or ())
    estimates = Estimates(
        host=bounded("host", job, sizes, lambda job, sizes: estimate_host(job, sizes, machine)),
        shm=bounded("shm", job, sizes, lambda job, sizes: estimate_shm(job, sizes, machine)),
        gpu=bounded("gpu", job.on_gpu(), sizes, lambda job, sizes: estimate_gpu(job, sizes, machine), gpus)
        if wants_gpu
        else None,
        checkpoint=bounded("disk", job, sizes, estimate_checkpoint),
    )
    if job.spec.measurement:
        from preflight.estimate.measured import apply_measured

        return apply_measured(estimates, job.spec.measurement, job, sizes, machine)
    return estimates
