"""Pure arithmetic: named terms per phase, and the peak is the largest phase."""

from functools import partial

from preflight.estimate.doubt import Formula, bounded
from preflight.estimate.gpu import estimate_checkpoint, estimate_gpu
from preflight.estimate.host import estimate_host
from preflight.estimate.shm import estimate_shm
from preflight.records.estimate import Estimate, Estimates
from preflight.records.job import Job
from preflight.records.key import Resource
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.sizes import Sizes


def estimate(
    job: Job,
    sizes: Sizes,
    machine: Machine,
    measurement: Measurement | None = None,
    only: tuple[Resource, ...] | None = None,
) -> Estimates:
    """Estimate a job. A search names the `only` resources that it needs, and gets no `low` that it can trust."""
    if not job.is_described:
        return Estimates()
    if measurement:
        only = None

    def one(resource: Resource, job: Job, formula: Formula) -> Estimate | None:
        if only is None:
            return bounded(resource, job, sizes, formula, len(machine.visible_gpus or ()))
        return formula(job, sizes) if resource in only else None

    estimates = Estimates(
        host=one("host", job, partial(estimate_host, machine=machine)),
        shm=one("shm", job, partial(estimate_shm, machine=machine)),
        checkpoint=one("disk", job, estimate_checkpoint),
    )
    if job.launch.device != "cpu":  # `auto` without a GPU still learns which card it would need
        estimates = estimates._replace(gpu=one("gpu", job.on_gpu(), partial(estimate_gpu, machine=machine)))
    if measurement:
        from preflight.estimate.measured import apply_measured

        return apply_measured(estimates, measurement, job, sizes, machine)
    return estimates
