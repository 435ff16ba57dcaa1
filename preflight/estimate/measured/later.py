"""What a rehearsal showed without holding it: growth, caches that fill, and what other ranks put on GPU 0."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import inf

from preflight.estimate.gpu.overhead import context_term
from preflight.estimate.measured.baseline import MeasuredJob, measured_term
from preflight.estimate.terms import times
from preflight.records.estimate import Estimate, Gap, Range, Term, total_size
from preflight.records.measurement import Rehearsal
from preflight.records.observations import DataScan, Growth

ON_FIRST_CARD = "other ranks' tensors on GPU 0"
RESUMED = "the checkpoint, after a restart"
DATASET_CACHE = "what the dataset keeps of its samples"

RAM_GROWTH = Range(0.5, 1, 1.1)  # the heap's size is read less exactly than the GPU's


def with_later_gpu(estimate: Estimate, measured: MeasuredJob) -> Estimate:
    """Add to a GPU's peak what comes later in the run."""
    gpu, rehearsal = measured.run.gpu, measured.run.rehearsal or Rehearsal()
    terms = [Term.of(RESUMED, "data", Range.exact(rehearsal.resumed_gpu_bytes).uncertain())]
    for growth in _growths(rehearsal, "gpu"):
        phases = [peak.allocated for peak in gpu.peaks if peak.phase == growth.phase]
        below_peak = gpu.allocated - phases[0] if phases else 0
        terms.append(_grown(growth, Range.exact(max(growth.unseen - below_peak, 0))))
    if gpu.first_card_bytes:
        each = Range.exact(gpu.first_card_bytes) + context_term(measured.machine).size
        terms.append(times(measured_term(ON_FIRST_CARD, "data", each), measured.job.launch.nproc - 1, "rank"))
    return _with_terms(estimate, terms, _unscanned(rehearsal.scans), measured)


def with_later_host(estimate: Estimate, measured: MeasuredJob) -> Estimate:
    """Add to a node's RAM what comes later in the run."""
    rehearsal = measured.run.rehearsal or Rehearsal()
    cached = sum(_cached_bytes(scan, measured) for scan in rehearsal.scans)
    terms = [measured_term(DATASET_CACHE, "data", Range(0, 1, RAM_GROWTH.high) * cached)]
    if not cached or measured.job.loader.num_workers:  # otherwise that cache is what grew, and it has an end
        terms += [_grown(growth, RAM_GROWTH * growth.unseen) for growth in _growths(rehearsal, "host")]
    return _with_terms(estimate, [times(term, measured.job.launch.nproc, "rank") for term in terms], (), measured)


def _growths(rehearsal: Rehearsal, memory: str) -> list[Growth]:
    return [growth for growth in rehearsal.growths if growth.memory == memory]


def _grown(growth: Growth, size: Range) -> Term:
    return measured_term(growth.name, "data", size if growth.is_certain else size.uncertain())


def _cached_bytes(scan: DataScan, measured: MeasuredJob) -> float:
    """Workers that start afresh in each epoch keep only this rank's part of the data."""
    job, train = measured.job, measured.job.train
    samples = scan.samples or 0
    most = samples * scan.keepers or samples / job.world_size
    read = (
        train.steps * train.grad_accum * train.batch_size
        if scan.feeds_steps and train.steps and train.batch_size
        else inf
    )
    return scan.kept_bytes * min(most, read)


def _unscanned(scans: Iterable[DataScan]) -> Iterator[Gap]:
    if any(scan.sizes_vary and not (scan.is_whole or scan.is_capped) for scan in scans):
        yield Gap("the longest samples, which were not all scanned", "cut the samples to a greatest length")


def _with_terms(estimate: Estimate, terms: list[Term], gaps: Iterable[Gap], measured: MeasuredJob) -> Estimate:
    terms = [term._replace(low=0, measured=False) if measured.is_guess else term for term in terms if term.high]
    added, all_gaps = total_size(terms), (*estimate.gaps, *gaps)
    return replace(
        estimate,
        low=estimate.low + round(added.low),
        expected=estimate.expected + round(added.expected),
        high=None if all_gaps or estimate.high is None else estimate.high + round(added.high),
        terms=(*estimate.terms, *terms),
        gaps=all_gaps,
    )
