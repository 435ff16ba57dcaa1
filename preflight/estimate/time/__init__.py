"""How long a step and the whole run take.

A step's work comes from a measurement or from a transformer's dimensions, and `step.price` prices either for any card.
"""

from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

from preflight.estimate.gpu.plan import Plan
from preflight.estimate.time.formulas import transformer_workload
from preflight.estimate.time.kernels import least_seconds
from preflight.estimate.time.step import Price, Workload, price, side_by_side
from preflight.records.cards import Card, cards_meant, find_card, is_pcie
from preflight.records.context import Context
from preflight.records.estimate import Range
from preflight.records.measurement import Measurement, Rehearsal, TimeUse
from preflight.records.timing import Basis, Duration, Timing

if TYPE_CHECKING:
    from preflight.estimate.measured.baseline import MeasuredJob

MOST_NAMES = 4  # of what could not be priced
PCIE_LINK = 32  # GB/s
OTHER_CPU = Range(0.6, 1, 2)  # the loader was timed on this machine's
SPARE_WORKERS = 1.25  # batches do not all take equally long
SAVE_SECONDS = Range(1 / 4e9, 1 / 1e9, 1 / 0.2e9)  # for each byte
START_SECONDS = Range(0, 0, 60)  # imports and loading, which were not timed
FORWARD_SHARE = Range(0.1, 1 / 3, 1)  # an evaluation's batch that was not recorded, against a training batch


class _Step(NamedTuple):
    """A step on one card, without its loader."""

    basis: Basis
    workload: Workload
    price: Price

    @property
    def seconds(self) -> Range:
        return self.price.seconds * self.workload.factor

    @property
    def least(self) -> float:
        """No bound follows from work that is in doubt."""
        return 0 if self.workload.doubts else self.price.least * self.workload.factor.low


def estimate_time(ctx: Context) -> Timing | None:
    """Return the job's time on its card. None where its work or the card's speed is unknown."""
    job, run, cards = ctx.job, ctx.measurement, _cards(ctx)
    measured = _measured_job(ctx, run) if run else None
    candidates: Sequence[Card | None] = cards if cards else (None,)  # a timed step needs no table
    found = [one for card in candidates if (one := _step_on(card, ctx, measured))]
    if not found or not job.uses_cuda:
        return None
    usual, least = found[0], min(step.least for step in found)
    lows, highs = [step.seconds.low for step in found], [step.seconds.high for step in found]
    busy = Range(min(lows), usual.seconds.expected, max(highs))
    loader = run.time.loader_seconds * _samples_ratio(measured) if run and run.time and measured else 0
    fed = _fed(ctx, loader)
    step, steps, total = _with_loader(ctx, busy, fed), _steps(ctx, measured), None
    evaluation = _evaluation(ctx, step, cards)
    if steps:
        least_total = least * steps if steps == job.train.steps else 0
        total = _duration(least_total, step * steps + _between_steps(ctx, evaluation))
    parts = _parts(usual, fed)
    doubts = usual.workload.doubts
    if usual.price.unpriced:
        doubts += (f"could not price {', '.join(usual.price.unpriced[:MOST_NAMES])}",)
    return Timing(
        step=_duration(least, step),
        total=total,
        steps=steps,
        card=" or ".join(dict.fromkeys(card.name for card in cards)) or "its GPU",
        basis=usual.basis,
        bound=max(parts, key=parts.__getitem__),
        parts=tuple((name, seconds) for name, seconds in parts.items() if seconds),
        doubts=doubts,
        evaluation=evaluation.expected if run and run.outcome.evaluated else None,
        idle=max(fed.low - busy.expected, 0),
        workers=ceil(SPARE_WORKERS * loader / busy.expected) if loader and busy.expected else None,
    )


def _measured_job(ctx: Context, run: Measurement) -> "MeasuredJob":
    from preflight.estimate.measured.baseline import MeasuredJob

    return MeasuredJob.of(run, ctx.job, ctx.sizes, ctx.machine)


def _samples_ratio(measured: "MeasuredJob") -> float:
    """Return a rank's samples in a step, over those of the measured step."""
    return measured.ratio("train.batch_size") * measured.ratio("train.grad_accum")


def _parts(step: _Step, fed: Range) -> dict[str, float]:
    factor = step.workload.factor.expected
    return {
        "the card": step.price.card.expected * factor,
        "the network": step.price.network.expected * factor,
        "Python": step.price.host.expected * factor,
        "the loader": fed.expected,
    }


def count_saves(ctx: Context) -> int | None:
    """Return how many times the whole run saves, where that is known."""
    rehearsal = ctx.measurement and ctx.measurement.rehearsal
    if rehearsal and rehearsal.saves is not None and not ctx.job.train.save_every:
        return rehearsal.saves
    return ctx.job.saves


def _steps(ctx: Context, measured: "MeasuredJob | None") -> int | None:
    """A run whose length was observed is taken to go through as many samples with another batch, or more ranks."""
    job = ctx.job
    if not (measured and job.train.steps and job.origin("train.steps") == "measured"):
        return job.train.steps
    ratio = _samples_ratio(measured) * job.parallelism.data / measured.as_measured().parallelism.data
    return max(round(job.train.steps / ratio), 1)


def _duration(least: float, seconds: Range) -> Duration:
    return Duration(least, max(seconds.low, least), seconds.expected, seconds.high)


def _cards(ctx: Context) -> list[Card]:
    """Return the cards that the job may get, the usual one first."""
    gpu = next(iter(ctx.machine.visible_gpus or ()), None)
    if gpu is None:
        return []
    if gpu.least_memory and (usual := find_card(ctx.job.resources.gpu or "")):
        return [usual, *cards_meant(ctx.job.resources.gpu or "")]
    card = find_card(gpu.name or "")
    if card and is_pcie(gpu.name or "") and not is_pcie(card.title):
        card = card._replace(peaks=card.peaks._replace(link=PCIE_LINK))
    return [card] if card else []


def _step_on(card: Card | None, ctx: Context, measured: "MeasuredJob | None") -> _Step | None:
    """A measured step comes before the formulas, unless the job has changed in a way that only they can follow."""
    by_formulas = _by_formulas(card, ctx) if card else None
    if not (measured and measured.run.time):
        return by_formulas
    from preflight.estimate.time.measured import follows_changes, recorded_workload, timed_price, with_doubts

    seen = measured.run.time
    if by_formulas and not follows_changes(measured):
        return by_formulas
    if seen.seconds:
        in_line = 0 if measured.as_measured().loader.num_workers else seen.loader_seconds
        timed = timed_price(measured, max(seen.seconds - in_line, seen.seconds / 100), card)
        return _Step("timed", with_doubts(measured, seen, Workload()), timed)
    if not (seen.step and card):
        return by_formulas
    workload = recorded_workload(measured, seen, seen.step)
    return _Step("recorded", workload, price(workload.work, card, ctx.job.launch.nproc))


def _by_formulas(card: Card, ctx: Context) -> _Step | None:
    """Windows and packing may leave attention far less to do, so it is no part of the least."""
    plan = Plan.of(ctx.job, ctx.sizes, ctx.machine)
    workload = transformer_workload(plan) if plan else None
    if workload is None:
        return None
    least = sum(least_seconds(group, card) for group in workload.work.kernels if "attention" not in group.kind)
    return _Step("formulas", workload, price(workload.work, card, ctx.job.launch.nproc)._replace(least=least))


def _fed(ctx: Context, loader_seconds: float) -> Range:
    """Return how long a rank's loader takes over work of this many CPU seconds."""
    workers: float = ctx.job.loader.num_workers
    if ctx.machine.cpus:
        workers = min(workers, ctx.machine.cpus / ctx.job.launch.nproc)
    return OTHER_CPU * loader_seconds / max(workers, 1)


def _with_loader(ctx: Context, busy: Range, fed: Range) -> Range:
    """Without workers the card waits while a batch is made, unless the script never waits for the card."""
    if ctx.job.loader.num_workers:
        return side_by_side(busy, fed)
    return Range(max(busy.low, fed.low), busy.expected + fed.expected, busy.high + fed.high)


def _evaluation(ctx: Context, step: Range, cards: list[Card]) -> Range:
    """Return the seconds of one evaluation."""
    train, run = ctx.job.train, ctx.measurement
    rehearsal, seen = (run and run.rehearsal) or Rehearsal(), (run and run.time) or TimeUse()
    batch = step * FORWARD_SHARE / train.grad_accum
    if seen.evaluation and cards:
        busy = price(seen.evaluation, cards[0], ctx.job.launch.nproc).seconds
        batch = _with_loader(ctx, busy, _fed(ctx, seen.evaluation_loader_seconds))
    return batch * max(rehearsal.evaluation_batches, 1)


def _between_steps(ctx: Context, evaluation: Range) -> Range:
    """Return the seconds of starting, evaluating and saving."""
    rehearsal = (ctx.measurement and ctx.measurement.rehearsal) or Rehearsal()
    evaluating = evaluation * (rehearsal.evaluations or 0)
    saves, checkpoint = count_saves(ctx) or 0, ctx.estimates.checkpoint
    size = rehearsal.save_bytes or (checkpoint.expected if checkpoint else 0)
    return START_SECONDS + evaluating + SAVE_SECONDS * (saves * size / ctx.job.launch.nnodes)
