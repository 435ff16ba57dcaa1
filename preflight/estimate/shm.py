"""What a node's ranks keep in /dev/shm."""

from preflight.records.estimate import Estimate
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes


def estimate_shm(job: Job, sizes: Sizes, machine: Machine) -> Estimate | None:
    return None
