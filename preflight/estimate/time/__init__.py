"""How long a step and the whole run take.

A step's work comes from a measurement or from a transformer's dimensions, and `step.price` prices either for any card.
"""

from math import ceil
from typing import Any

from preflight.estimate.gpu.plan import Plan
from preflight.estimate.time.formulas import transformer_workload
from preflight.estimate.time.step import Price, Workload, price, side_by_side
from preflight.records.cards import Card, cards_meant, find_card, is_pcie
from preflight.records.context import Context
from preflight.records.estimate import Range
from preflight.records.measurement import Rehearsal, TimeUse
from preflight.records.timing import Duration, Timing

PCIE_LINK = 32  # GB/s
OTHER_CPU = Range(0.6, 1, 2)  # the loader was timed on this machine's
SPARE_WORKERS = 1.25  # batches do not all take equally long
SAVE_SECONDS = Range(1 / 4e9, 1 / 1e9, 1 / 0.2e9)  # for each byte
START_SECONDS = Range(0, 0, 60)  # imports and loading, which were not timed
FORWARD_SHARE = Range(0.1, 1 / 3, 1)  # an evaluation's batch that was not recorded, against a training batch


def estimate_time(ctx: Context) -> Timing | None:
    """Return the job's time on its card. None where its work or the card's speed is unknown."""
    cards = _cards(ctx)
    if not ctx.job.uses_cuda or not (found := _priced(ctx, cards[0] if cards else None)):
        return None
    basis, workload, priced, loader = found
    busy = priced.seconds * workload.factor
    least = priced.least * workload.factor.low * (not workload.doubts)
    for other in filter(None, (_priced(ctx, card) for card in cards[1:])):
        seconds, least = other[2].seconds * workload.factor, min(least, other[2].least)
        busy = Range(min(busy.low, seconds.low), busy.expected, max(busy.high, seconds.high))
    fed = _fed(ctx, loader)
    step = _with_loader(ctx, busy, fed)
    parts = {"the card": priced.card, "the network": priced.network, "Python": priced.host}
    expected = {name: (part * workload.factor).expected for name, part in parts.items()} | {"the loader": fed.expected}
    bound: Any = max(expected, key=expected.__getitem__)
    unpriced = (f"could not price {', '.join(priced.unpriced[:4])}",) if priced.unpriced else ()
    steps = _steps(ctx)
    least_total = least * steps if steps and steps == ctx.job.train.steps else 0
    return Timing(
        step=_duration(least, step),
        total=_duration(least_total, step * steps + _between_steps(ctx, step, cards)) if steps else None,
        steps=steps,
        card=cards[0].name if cards else "its GPU",
        basis=basis,
        bound=bound,
        parts=tuple((name, seconds) for name, seconds in expected.items() if seconds),
        doubts=workload.doubts + unpriced,
        idle=max(fed.low - busy.expected, 0),
        workers=ceil(SPARE_WORKERS * loader / busy.expected) if loader and busy.expected else None,
    )


def count_saves(ctx: Context) -> int | None:
    """Return how many times the whole run saves, where that is known."""
    train, rehearsal = ctx.job.train, ctx.measurement and ctx.measurement.rehearsal
    if train.steps and train.save_every:
        return ceil(train.steps / train.save_every)
    if rehearsal and rehearsal.saves is not None:
        return rehearsal.saves
    if train.epochs and train.saves_per_epoch:
        return ceil(train.epochs * train.saves_per_epoch)
    return None


def _steps(ctx: Context) -> int | None:
    """A run whose length was observed is taken to go through as many samples with another batch, or more ranks."""
    job, run = ctx.job, ctx.measurement
    if not (run and job.train.steps and job.origin("train.steps") == "measured"):
        return job.train.steps
    from preflight.estimate.measured.baseline import MeasuredJob
    from preflight.estimate.time.measured import samples_ratio

    then = MeasuredJob.of(run, job, ctx.sizes, ctx.machine)
    ratio = samples_ratio(then) * job.parallelism.data / then.as_measured().parallelism.data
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


def _priced(ctx: Context, card: Card | None) -> tuple[Any, Workload, Price, float] | None:
    """Return the basis of the step's time, its work, its price, and the CPU seconds of its loader."""
    job, run = ctx.job, ctx.measurement
    plan = Plan.of(job, ctx.sizes, ctx.machine)
    by_formulas = transformer_workload(plan) if plan and card else None
    loader = 0.0
    if run and run.time:
        from preflight.estimate.measured.baseline import MeasuredJob
        from preflight.estimate.time import measured

        seen, then = run.time, MeasuredJob.of(run, job, ctx.sizes, ctx.machine)
        loader = seen.loader_seconds * measured.samples_ratio(then)
        is_usable = measured.follows_changes(then) or not by_formulas
        if seen.seconds and is_usable:
            in_line = 0 if then.as_measured().loader.num_workers else seen.loader_seconds
            priced = measured.timed_price(then, max(seen.seconds - in_line, seen.seconds / 100), card)
            return "timed", measured.with_doubts(then, seen, Workload()), priced, loader
        if seen.step and is_usable and card:
            workload = measured.recorded_workload(then, seen, seen.step)
            return "recorded", workload, price(workload.work, card, job.launch.nproc), loader
    if not (by_formulas and card):
        return None
    return "formulas", by_formulas, price(by_formulas.work, card, job.launch.nproc), loader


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


def _between_steps(ctx: Context, step: Range, cards: list[Card]) -> Range:
    """Return the seconds of starting, evaluating and saving."""
    train, run = ctx.job.train, ctx.measurement
    rehearsal, seen = (run and run.rehearsal) or Rehearsal(), (run and run.time) or TimeUse()
    batch = step * FORWARD_SHARE / train.grad_accum
    if seen.evaluation and cards:
        busy = price(seen.evaluation, cards[0], ctx.job.launch.nproc).seconds
        batch = _with_loader(ctx, busy, _fed(ctx, seen.evaluation_loader_seconds))
    evaluating = batch * (rehearsal.evaluations or 0) * max(rehearsal.evaluation_batches, 1)
    saves, checkpoint = count_saves(ctx) or 0, ctx.estimates.checkpoint
    size = rehearsal.save_bytes or (checkpoint.expected if checkpoint else 0)
    return START_SECONDS + evaluating + SAVE_SECONDS * (saves * size / ctx.job.launch.nnodes)
