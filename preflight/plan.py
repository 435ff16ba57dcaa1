"""What to rent: for each card, the fewest that hold the job."""

import math
from collections.abc import Iterator
from dataclasses import replace

from preflight.engine import Facts, Say, context_of, gather, selection_of
from preflight.fixes.largest import BATCH, largest_value
from preflight.fixes.remedies import Remedy
from preflight.fixes.search import changes_of, ordinary_changes
from preflight.fixes.writing import measure_command
from preflight.judge import judge
from preflight.records.cards import CARDS, Card, CardChoice
from preflight.records.context import Context
from preflight.records.plan import Offer, RentalPlan
from preflight.records.request import Request
from preflight.records.units import plural

CARDS_PER_NODE = 8
COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def plan(request: Request, say: Say) -> RentalPlan:
    """Size the job on every card that is commonly rented, or on the one of `--gpu`."""
    chosen = request.gpu
    # With any card named, this machine's own GPUs are not read.
    facts = gather(replace(request, gpu=chosen or CardChoice(CARDS[-1], None)), say)
    say("trying the cards")
    cards = [chosen.card] if chosen else [card for card in CARDS if card.is_rented]
    contexts = {card: _on(card, facts) for card in cards}
    largest = contexts[cards[-1]]
    estimate = largest.what_if(_batch_if_missing(largest)).estimates.gpu
    if estimate is None or estimate.high is None:
        return RentalPlan(
            largest.job,
            largest.measurement,
            unknowns=estimate.gaps if estimate else (),
            measure_command=measure_command(request),
        )
    offers, too_small, unfit = [], [], {}
    # What is wrong on every card, such as a missing package, is for a plain check to say.
    problems = {card: _problems(ctx, facts) for card, ctx in contexts.items()}
    everywhere = set.intersection(*(set(found) for found in problems.values())) if len(cards) > 1 else set()
    fewest = 1
    for card in reversed(cards):  # a smaller card never needs fewer
        if own := [summary for id, summary in problems[card].items() if id not in everywhere]:
            unfit[card] = own[0]
        elif offer := _fewest(card, contexts[card], fewest):
            offers.append(offer)
            fewest = offer.count
        else:
            too_small.append(card)
            fewest = COUNTS[-1] + 1
    offers.sort(key=lambda offer: (offer.count, offer.card.usable))
    return RentalPlan(largest.job, largest.measurement, tuple(offers), tuple(reversed(too_small)), unfit, is_sized=True)


def _on(card: Card, facts: Facts) -> Context:
    request = replace(facts.request, gpu=CardChoice(card, CARDS_PER_NODE))
    return context_of(facts._replace(request=request), is_trial=True)


def _batch_if_missing(ctx: Context) -> dict[str, int]:
    return {} if ctx.job.train.batch_size else {BATCH: 1}


def _problems(ctx: Context, facts: Facts) -> dict[str, str]:
    """Return what rules a card out: not its memory, how well the job was read, or what a variable of NCCL cures."""
    checks = [one for one in facts.checks if not one.id.startswith(("memory.", "job.config", "dist."))]
    trial = ctx.what_if({"launch.nproc": min(ctx.job.launch.nproc, CARDS_PER_NODE)})
    verdicts = judge(trial, checks, selection_of(facts.request, trial))
    found = {}
    for verdict in verdicts:
        for finding in verdict.problems:
            if not finding.is_undecided:
                found[f"{verdict.id}:{finding.subject}"] = finding.summary
    return found


def _fewest(card: Card, ctx: Context, at_least: int) -> Offer | None:
    layout = ctx.job.parallelism
    group = max(layout.tensor * layout.pipeline * layout.context, layout.expert)
    for count in COUNTS:
        if count < at_least or count % group:
            continue
        remedies = list(_spread_over(count, ctx))
        further = ordinary_changes(ctx.sketch(changes_of(remedies), "gpu"), "gpu")
        if further is not None:
            return _offer(card, count, ctx, [*remedies, *further])
    return None


def _spread_over(count: int, ctx: Context) -> Iterator[Remedy]:
    """Launch this many ranks, and accumulate so that an optimizer step sees as many samples as before."""
    job = ctx.job
    ranks = {"launch.nproc": min(count, CARDS_PER_NODE), "launch.nnodes": max(1, count // CARDS_PER_NODE)}
    if job.resources.gpus is not None:
        ranks["resources.gpus"] = ranks["launch.nproc"]
    batch, steps = job.train.batch_size or 1, job.train.grad_accum
    per_rank, remainder = divmod(batch * steps * job.world_size, count)
    chose_ranks = "launch.nproc" in job.given and job.given["launch.nproc"].value != "auto"
    if remainder or not job.train.batch_size or not (chose_ranks or job.train.global_batch_size):
        per_rank = batch * steps
    new_batch = math.gcd(batch, per_rank)
    new_steps = per_rank // new_batch
    yield Remedy("", ranks | {BATCH: new_batch, "train.grad_accum": new_steps})
    if new_batch != batch:
        yield Remedy(f"batch {new_batch} × {plural(new_steps, 'step')}", {BATCH: new_batch})
    elif new_steps != steps:
        yield Remedy(f"accumulate {plural(new_steps, 'step')}", {"train.grad_accum": new_steps})


def _offer(card: Card, count: int, ctx: Context, remedies: list[Remedy]) -> Offer:
    changes = changes_of(remedies)
    estimates = ctx.what_if(changes).estimates
    assert estimates.gpu and estimates.host
    said = [remedy for remedy in remedies if remedy.text]
    batching = [remedy for remedy in said if set(remedy.changes) <= {BATCH, "train.grad_accum"}]
    said = [remedy for remedy in said if remedy not in batching[:-1]]  # the last one names both batch and steps
    return Offer(
        card=card,
        count=count,
        batch_size=largest_value(ctx, BATCH, changes) or changes[BATCH],
        set=changes,
        changes=tuple(remedy.label or remedy.text for remedy in said),
        gpu=estimates.gpu,
        host=estimates.host,
        shm=estimates.shm,
    )
