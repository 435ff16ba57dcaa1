"""A measured step, scaled to the batch and the ranks of the job that is being judged."""

from preflight.estimate.measured.baseline import MeasuredJob
from preflight.estimate.measured.gpu import shards
from preflight.estimate.time import kernels
from preflight.estimate.time.collectives import implied_collectives
from preflight.estimate.time.step import Price, Workload, network_seconds, scaled
from preflight.records.cards import Card, find_card
from preflight.records.estimate import Range
from preflight.records.measurement import TimeUse
from preflight.records.observations import Collectives, Kernels, Work

OTHER_JOB = Range(0.5, 1, 2)
VARYING = 1.01  # steps that differ by more had batches of other sizes
UNSEEN_BATCHES = Range(0.7, 1, 1.1)  # a few steps are a small sample, and sorted data starts with its longest
TIMED_SPREAD = Range(0.85, 1, 1.15)  # our observers slow a step, and a warm card slows itself

# The keys that a measured step is scaled to, or that hardly move it, by how they begin
_FOLLOWED = (
    *("launch.", "loader.", "dataset.", "model.load", "model.whole_on_gpu", "optimizer.impl", "train.eval_"),
    *("train.batch_size", "train.grad_accum", "train.global_batch_size", "train.sync_each_batch"),
    *("train.strategy", "train.activation_checkpointing"),
)


def follows_changes(measured: MeasuredJob) -> bool:
    """Say whether the step can be scaled to all that has changed since it was measured."""
    return not measured.run.changes.edits and all(key.startswith(_FOLLOWED) for key in measured.changes)


def recorded_workload(measured: MeasuredJob, seen: TimeUse, step: Work) -> Workload:
    """Return the work that the virtual GPU saw, as this job would do it."""
    work = Work(_kernels(measured, step), _collectives(measured, step))
    return with_doubts(measured, seen, Workload(work))


def with_doubts(measured: MeasuredJob, seen: TimeUse, workload: Workload) -> Workload:
    """Widen a workload by all that may set the real run's steps apart from the measured ones."""
    scans = measured.run.rehearsal.scans if measured.run.rehearsal else ()
    sizes_vary = measured.run.gpu.shapes_vary or any(scan.feeds_steps and scan.sizes_vary for scan in scans)
    if sizes_vary or (seen.step and seen.spread > VARYING):
        root = seen.spread**0.5
        workload = workload.doubted(UNSEEN_BATCHES * Range(1 / root, 1, root), "its steps may differ in size")
    if measured.run.gpu.doubt or measured.job.train.objective in ("grpo", "ppo"):
        workload = workload.doubted(OTHER_JOB, "its work may depend on values that the virtual GPU made up")
    if not follows_changes(measured):
        workload = workload.doubted(OTHER_JOB, "the job has changed since it was measured")
    return workload


def timed_price(measured: MeasuredJob, seconds: float, card: Card | None) -> Price:
    """Return the seconds of a real step, with the collectives that the stand-in groups left out."""
    batch = measured.ratio("train.batch_size")
    busy = TIMED_SPREAD * Range(min(batch, 1), batch, max(batch, 1)) * (seconds * measured.ratio("train.grad_accum"))
    if card is None:
        return Price(0, busy, Range(), Range())
    if timed_on := find_card(measured.run.fingerprint.card or ""):
        arithmetic = "fp32" if measured.job.train.precision == "fp32" else "16-bit"
        computing = kernels.product_rate(timed_on, arithmetic) / kernels.product_rate(card, arithmetic)
        ratios = sorted((computing, timed_on.peaks.memory / card.peaks.memory))
        busy *= Range(min(ratios[0], 1), sum(ratios) / 2, max(ratios[1], 1))
    by_phase = {"forward": busy.expected / 3, "backward": 2 * busy.expected / 3}
    return Price(0, busy, network_seconds(_implied(measured), by_phase, card, measured.job.launch.nproc), Range())


def _kernels(measured: MeasuredJob, step: Work) -> tuple[Kernels, ...]:
    job, before = measured.job, measured.as_measured()
    batch, passes = measured.ratio("train.batch_size"), measured.ratio("train.grad_accum")
    state = shards(before, "optimizer") / shards(job, "optimizer")
    recomputed = bool(job.train.activation_checkpointing) - bool(before.train.activation_checkpointing)
    found = []
    for group in step.kernels:
        if group.phase == "optimizer":
            found.append(scaled(group, 1, state))
            continue
        growing = group.traffic - group.fixed_traffic
        resized = group._replace(
            operations=round(group.operations * batch), traffic=round(group.fixed_traffic + growing * batch)
        )
        if recomputed > 0 and group.phase == "forward":
            found.append(scaled(resized, passes)._replace(phase="backward"))
        # The forward pass that is done again was a third of the backward pass.
        found.append(scaled(resized, passes * (2 / 3 if recomputed < 0 and group.phase == "backward" else 1)))
    return tuple(found)


def _collectives(measured: MeasuredJob, step: Work) -> tuple[Collectives, ...]:
    job, before = measured.job, measured.as_measured()
    if "train.strategy" in measured.changes or before.world_size == 1 < job.world_size:
        return _implied(measured)
    found = []
    for group in step.collectives:
        ranks = job.world_size if group.ranks == before.world_size else group.ranks
        is_once = group.phase == "optimizer" or (group.phase, group.kind) == ("backward", "all-reduce")
        times = 1 if is_once else measured.ratio("train.grad_accum")
        found.append(group._replace(ranks=ranks, calls=round(group.calls * times), size=round(group.size * times)))
    return tuple(found)


def _implied(measured: MeasuredJob) -> tuple[Collectives, ...]:
    before, peaks = measured.as_measured(), measured.run.gpu.peaks
    weights = max((peak.weights for peak in peaks), default=0) * shards(before, "weights")
    gradients = max((peak.gradients for peak in peaks), default=0) * shards(before, "gradients")
    return implied_collectives(measured.job, weights, gradients)
