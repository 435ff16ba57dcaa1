"""Putting what `measure` saw in place of the formulas' terms."""

from preflight.records.estimate import Estimates
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes


def apply_measured(estimates: Estimates, job: Job, sizes: Sizes, machine: Machine) -> Estimates:
    return estimates
