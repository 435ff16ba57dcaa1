"""Putting what `measure` saw in place of the formulas' terms, scaled to whatever has changed since."""

from dataclasses import replace

from preflight.estimate import names
from preflight.estimate.measured.gpu import measured_gpu
from preflight.estimate.measured.host import measured_host, shm_terms
from preflight.estimate.measured.then import MeasuredJob
from preflight.records.estimate import Estimate, Estimates, Gap
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.sizes import Sizes

GUESS_HIGH = 1.25  # a margin, not a measurement: nobody has seen the changed job run

UNFINISHED = Gap("what the script had not reached", "put right what stopped the script, then measure again")
NOTHING = Estimate(0, 0, 0, "", ())


def apply_measured(formulas: Estimates, seen: Measurement, job: Job, sizes: Sizes, machine: Machine) -> Estimates:
    """Return the estimates with measured terms wherever the run gave some."""
    measured = MeasuredJob.of(seen, job, sizes, machine)
    shm = shm_terms(measured, formulas)
    host = _widened(measured_host(measured, formulas, shm), formulas.host, measured)
    queues = _widened(Estimate.peak({names.TRAINING: shm}), formulas.shm, measured)
    gpu = measured_gpu(measured, formulas.gpu)
    if not seen.finished:
        host = _lower_bound(host, formulas.host)
        # A run that got nowhere near /dev/shm says nothing of it.
        queues = _lower_bound(queues, formulas.shm) if queues.expected else formulas.shm or NOTHING
        gpu = gpu and _lower_bound(gpu, formulas.gpu)
    return formulas._replace(host=host, shm=queues, gpu=gpu or formulas.gpu)


def _widened(estimate: Estimate, formula: Estimate | None, measured: MeasuredJob) -> Estimate:
    """Widen a node's estimate so that no failure rests on a changed job, or on an unknown number of ranks."""
    high = estimate.high and round(estimate.high * GUESS_HIGH)
    if measured.is_guess:
        terms = tuple(term._replace(measured=False) for term in estimate.terms)
        return replace(estimate, low=min((formula or NOTHING).low, estimate.expected), high=high, terms=terms)
    if not measured.job.is_certain("launch.nproc"):
        return replace(estimate, low=estimate.low // measured.job.launch.nproc, high=high)
    return estimate


def _lower_bound(estimate: Estimate, formula: Estimate | None) -> Estimate:
    """A run that was cut short may fail a job, and never passes one or lowers the formula."""
    formula = formula or NOTHING
    larger = max(estimate, formula, key=lambda one: one.expected)
    return replace(larger, low=max(estimate.low, formula.low), high=None, gaps=(UNFINISHED,), uncounted=())
