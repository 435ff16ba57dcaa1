"""The peak of a node's unreclaimable RAM."""

from preflight.records.estimate import Estimate
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes


def estimate_host(job: Job, sizes: Sizes, machine: Machine) -> Estimate | None:
    return None
