"""Putting what `measure` saw in place of the formulas' terms, scaled to whatever has changed since."""

from dataclasses import replace

from preflight.estimate import names
from preflight.estimate.measured.baseline import MeasuredJob
from preflight.estimate.measured.gpu import measured_gpu
from preflight.estimate.measured.host import measured_host, shm_terms
from preflight.estimate.measured.later import with_later_gpu, with_later_host
from preflight.records.estimate import Estimate, Estimates, Gap
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.measurement import Measurement
from preflight.records.sizes import Sizes

GUESS_HIGH = 1.25  # a margin, not a measurement: nobody has seen the changed job run
OTHER_SURROUNDINGS = 0.25  # of a peak: library versions move one that far, and the card picks the kernels

UNFINISHED = Gap("what the script had not reached", "put right what stopped the script, then measure again")
EDITED = Gap("what changed since it was measured")
NOTHING = Estimate(0, 0, 0, "", ())


def apply_measured(formulas: Estimates, run: Measurement, job: Job, sizes: Sizes, machine: Machine) -> Estimates:
    """Return the estimates with measured terms wherever the run gave some."""
    measured = MeasuredJob.of(run, job, sizes, machine)
    shm_held = shm_terms(measured, formulas)
    host = _widened(measured_host(measured, formulas, shm_held), formulas.host, measured)
    shm = _widened(Estimate.peak({names.TRAINING: shm_held}), formulas.shm, measured)
    gpu = measured_gpu(measured, formulas.gpu)
    host, gpu = with_later_host(host, measured), gpu and with_later_gpu(gpu, measured)
    if run.changes.surroundings:
        host = _in_other_surroundings(host)
        gpu = gpu and _in_other_surroundings(gpu)
    if run.changes.edits or not run.outcome.finished:
        gap = EDITED if run.changes.edits else UNFINISHED
        host = _left_open(host, formulas.host, gap)
        # A run that got nowhere near /dev/shm says nothing of it.
        shm = _left_open(shm, formulas.shm, gap) if shm.expected else formulas.shm or NOTHING
        gpu = gpu and _left_open(gpu, formulas.gpu, gap)
    return formulas._replace(host=host, shm=shm, gpu=gpu or formulas.gpu)


def _in_other_surroundings(estimate: Estimate) -> Estimate:
    margin = round(OTHER_SURROUNDINGS * estimate.expected)
    return replace(
        estimate, low=round(estimate.low * (1 - OTHER_SURROUNDINGS)), high=estimate.high and estimate.high + margin
    )


def _widened(estimate: Estimate, formula: Estimate | None, measured: MeasuredJob) -> Estimate:
    """Widen a node's estimate so that no failure rests on a changed job, or on an unknown number of ranks."""
    high = estimate.high and round(estimate.high * GUESS_HIGH)
    if measured.is_guess:
        terms = tuple(term._replace(measured=False) for term in estimate.terms)
        return replace(estimate, low=min((formula or NOTHING).low, estimate.expected), high=high, terms=terms)
    if not measured.job.is_certain("launch.nproc"):
        return replace(estimate, low=estimate.low // measured.job.launch.nproc, high=high)
    return estimate


def _left_open(estimate: Estimate, formula: Estimate | None, gap: Gap) -> Estimate:
    """A run that was cut short, or of a job that was edited since, never passes a job or lowers the formula."""
    formula = formula or NOTHING
    larger = max(estimate, formula, key=lambda one: one.expected)
    return replace(larger, low=max(estimate.low, formula.low), high=None, gaps=(gap,), uncounted=())
