"""What to rent: for each card, the fewest that hold the job, and how long they take."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from preflight.engine import Facts, Say, context_of, gather, selection_of
from preflight.estimate.placement import place
from preflight.estimate.time import count_saves
from preflight.fixes.largest import BATCH, largest_value
from preflight.fixes.remedies import Remedy
from preflight.fixes.search import changes_of, ordinary_changes
from preflight.fixes.writing import can_apply, has_setting, measure_command, spell
from preflight.judge import judge
from preflight.measurements.changes import find_changes
from preflight.needs import TRAINERS
from preflight.records.cards import CARDS, Card, CardChoice, find_card
from preflight.records.context import Context
from preflight.records.estimate import Estimate
from preflight.records.job import Job
from preflight.records.measurement import Rehearsal
from preflight.records.plan import Offer, RentalPlan
from preflight.records.request import Request
from preflight.records.units import GiB, flag_size, flag_time, plural, time_to_ask

CARDS_PER_NODE = 8
COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
HEADROOM = 1.1  # for the page cache, and for what else runs on a node
WORKERS = (2, 4, 8, 16)  # a rented card seldom comes with more CPUs
USUAL_CARDS = ("A100-80GB", "H100")  # what is wrong on these too is not the fault of the card that was asked for
ACCUMULATION = "train.grad_accum"


def plan(request: Request, say: Say, prices: Mapping[Card, float]) -> RentalPlan:
    """Size the job on every card that is commonly rented or has a price, or on the one of `--gpu`."""
    chosen = request.gpu
    # With any card named, this machine's own GPUs are not read.
    facts = gather(replace(request, gpu=chosen or CardChoice(CARDS[-1], None)), say)
    say("trying the cards")
    cards = [chosen.card] if chosen else [card for card in CARDS if card.is_rented or card in prices]
    contexts = {card: _on(card, facts) for card in CARDS if card in cards or card.name in USUAL_CARDS}
    largest = contexts[cards[-1]]
    estimate = largest.what_if(_batch_if_missing(largest)).estimates.gpu
    if estimate is None or estimate.high is None:
        return RentalPlan(
            largest.job,
            largest.measurement,
            unknowns=estimate.gaps if estimate else (),
            measure_command=measure_command(request, largest.job),
        )
    offers, too_small, unconfirmed, unfit = [], [], [], {}
    # What is wrong on every card, such as a missing package, is for a plain check to say.
    problems = {card: _problems(ctx, facts) for card, ctx in contexts.items()}
    everywhere = set.intersection(*(set(found) for found in problems.values()))
    fewest = asked = (chosen and chosen.count_per_node) or 1
    measured_on = facts.measurement and find_card(facts.measurement.fingerprint.card or "")
    for card in reversed(cards):
        # A smaller card never needs fewer, unless it was measured on, and so has the narrower range.
        at_least = asked if card == measured_on else fewest
        if own := [summary for id, summary in problems[card].items() if id not in everywhere]:
            unfit[card] = own[0]
            continue
        if _is_unconfirmed(contexts[card]):
            unconfirmed.append(card)
        if offer := _fewest(card, contexts[card], at_least, prices.get(card)):
            offers.append(offer)
            fewest = max(fewest, offer.count)
        else:
            too_small.append(card)
            fewest = COUNTS[-1] + 1
    offers.sort(key=_order)
    return RentalPlan(
        largest.job,
        largest.measurement,
        offers=tuple(offers),
        too_small=tuple(card for card in reversed(too_small) if card not in unconfirmed),
        unconfirmed=tuple(reversed(unconfirmed)),
        unfit=unfit,
        is_sized=True,
    )


def _is_unconfirmed(ctx: Context) -> bool:
    """Whether the measured peak fits this card, and only the margin for another card or library does not."""
    run, estimate, capacity = ctx.measurement, ctx.estimates.gpu, ctx.capacity("gpu")
    if not (run and run.changes.surroundings and estimate and capacity):
        return False
    return estimate.expected <= capacity.free < estimate.sized_high


def _order(offer: Offer) -> tuple[float, ...]:
    cost = offer.cost(offer.compared_seconds)
    if cost is not None:
        return (0, cost)
    return (1, offer.count, offer.card.usable)


def _on(card: Card, facts: Facts) -> Context:
    """A measurement is exact on the card that it was taken on, and has a wider range on any other."""
    request = replace(facts.request, gpu=CardChoice(card, CARDS_PER_NODE))
    facts = facts._replace(request=request)
    if run := facts.measurement:
        machine = place(facts.machine, facts.spec, request).machine
        surroundings = find_changes(run, request, facts.spec, machine).surroundings
        facts = facts._replace(measurement=replace(run, changes=run.changes._replace(surroundings=surroundings)))
    return context_of(facts, is_trial=True)


def _batch_if_missing(ctx: Context) -> dict[str, int]:
    return {} if ctx.job.train.batch_size else {BATCH: 1}


def _problems(ctx: Context, facts: Facts) -> dict[str, str]:
    """Return what rules a card out: not its memory or speed, how the job was read, or what NCCL's variables cure."""
    checks = [one for one in facts.checks if not one.id.startswith(("memory.", "job.config", "job.time", "dist."))]
    trial = ctx.what_if({"launch.nproc": min(ctx.job.launch.nproc, CARDS_PER_NODE)})
    verdicts = judge(trial, checks, selection_of(facts.request, trial))
    found = {}
    for verdict in verdicts:
        for finding in verdict.problems:
            if not finding.is_undecided:
                found[f"{verdict.id}:{finding.subject}"] = finding.summary
    return found


def _fewest(card: Card, ctx: Context, at_least: int, price: float | None) -> Offer | None:
    layout = ctx.job.parallelism
    group = max(layout.tensor * layout.pipeline * layout.context, layout.expert)
    with_smaller_batch = None  # more ranks are preferred, as they keep the global batch
    for count in sorted({*COUNTS, min(at_least, CARDS_PER_NODE)}):
        if count < at_least or count % group:
            continue
        remedies = [_spread_over(count, ctx)]
        further = ordinary_changes(ctx.sketch(changes_of(remedies), "gpu"), "gpu")
        if further is None:
            continue
        if _is_one_process(ctx.job) or not any(remedy.note for remedy in further):
            return _offer(card, count, ctx, [*remedies, *further], price)
        with_smaller_batch = with_smaller_batch or _offer(card, count, ctx, [*remedies, *further], price)
    return with_smaller_batch


def _is_one_process(job: Job) -> bool:
    """Whether the job is a script of which nothing shows that it can run on several ranks."""
    if job.script is None or job.train.framework or "launch.nproc" in job.spellings:
        return False
    return job.launch.launcher == "none" and job.world_size == 1


def _spread_over(count: int, ctx: Context) -> Remedy:
    """Launch this many ranks, and accumulate so that an optimizer step sees about as many samples as before."""
    job = ctx.job
    ranks = {"launch.nproc": min(count, CARDS_PER_NODE), "launch.nnodes": max(1, count // CARDS_PER_NODE)}
    if job.resources.gpus is not None:
        ranks["resources.gpus"] = ranks["launch.nproc"]
    text = "a launch with torchrun and DDP" if count > 1 and _is_one_process(job) else ""
    if ctx.measurement and not job.train.batch_size:  # the script keeps whatever batch it ran with
        return Remedy(text, ranks)
    batch, steps = job.train.batch_size or 1, job.train.grad_accum
    per_rank = max(round(batch * steps * job.world_size / count), 1)
    chose_ranks = "launch.nproc" in job.given and job.given["launch.nproc"].value != "auto"
    if not job.train.batch_size or not (chose_ranks or job.train.global_batch_size):
        per_rank = batch * steps
    if steps == 1 and not has_setting(job, ACCUMULATION):
        return Remedy(text, ranks | {BATCH: per_rank})
    new_batch = math.gcd(batch, per_rank)
    return Remedy(text, ranks | {BATCH: new_batch, ACCUMULATION: per_rank // new_batch})


def _offer(card: Card, count: int, ctx: Context, remedies: list[Remedy], price: float | None) -> Offer:
    remedies = [*remedies, *_what_follows(ctx, remedies)]
    changes = changes_of(remedies)
    row = ctx.what_if(changes)
    job, estimates, time = row.job, row.estimates, row.time
    assert estimates.gpu and estimates.host
    left_out = (*estimates.host.uncounted, *(gap.what for gap in estimates.host.gaps))
    asked = {
        "resources.gpus": job.launch.nproc,
        "resources.cpus": job.launch.nproc * (job.loader.num_workers + 2),
        "resources.memory": _to_ask(estimates.host),
        "resources.shm": _to_ask(estimates.shm),
    }
    if time and time.total:
        asked["resources.time"] = time_to_ask(time.total.high)
    own = [key for key in changes if job.value(key) != ctx.job.value(key) and key not in (*asked, "model.load")]
    said = [remedy for remedy in remedies if remedy.text and not set(remedy.changes) <= {BATCH, ACCUMULATION}]
    has_shrunk = _global_batch(job) < _global_batch(ctx.job)
    notes = [remedy.note for remedy in remedies if remedy.note and has_shrunk]
    return Offer(
        card=card,
        count=count,
        batch_size=largest_value(ctx, BATCH, changes) or changes.get(BATCH, 1),
        set=changes,
        changes=(*(remedy.label or remedy.text for remedy in said), *notes),
        job=job,
        gpu=estimates.gpu,
        memory=asked["resources.memory"],
        shm=asked["resources.shm"],
        cpus=asked["resources.cpus"],
        left_out=tuple(dict.fromkeys(left_out)),
        disk=_disk(row),
        time=time,
        price=price,
        paste="\n".join(filter(None, (_request_lines(job, asked), spell(own, ctx.job, job)))),
    )


def _global_batch(job: Job) -> int:
    return (job.train.batch_size or 1) * job.train.grad_accum * job.parallelism.data


def _what_follows(ctx: Context, remedies: list[Remedy]) -> Iterator[Remedy]:
    """Yield what these changes bring with them, and the workers that these cards need."""
    changes = changes_of(remedies)
    if changes.get("train.strategy") == "zero3" and ctx.job.train.framework in TRAINERS:
        yield Remedy("", {"model.load": "direct"})  # transformers then builds the model already partitioned
    time = ctx.what_if(changes).time if ctx.measurement else None
    if time and time.idle and time.workers:
        count = next((count for count in WORKERS if count >= time.workers), WORKERS[-1])
        workers = {"loader.num_workers": count}
        if count > ctx.job.loader.num_workers and can_apply(workers, ctx.job.with_values(workers)):
            yield Remedy(plural(count, "worker"), workers)


def _to_ask(estimate: Estimate | None) -> int:
    return GiB * max(1, math.ceil(estimate.sized_high * HEADROOM / GiB) if estimate else 1)


def _disk(ctx: Context) -> int | None:
    """The oldest checkpoint goes only when the new one is whole."""
    train, checkpoint = ctx.job.train, ctx.estimates.checkpoint
    rehearsal = (ctx.measurement and ctx.measurement.rehearsal) or Rehearsal()
    if rehearsal.kept_bytes or not checkpoint:
        return rehearsal.kept_bytes or None
    counts = (count_saves(ctx), train.keep_checkpoints and train.keep_checkpoints + 1)
    return checkpoint.expected * min(filter(None, counts), default=1)


def _request_lines(job: Job, asked: Mapping[str, int]) -> str:
    """Ask the job's own scheduler for these resources, or Slurm where it has none."""
    nodes = f"#SBATCH --nodes={job.launch.nnodes}"
    if job.scheduler:
        changed = job.with_values(asked)
        lines = spell([key for key in asked if key in job.spellings], job, changed)
        return f"{nodes}\n{lines}" if lines.startswith("#SBATCH") else lines
    options = [
        f"--gpus-per-node={asked['resources.gpus']}",
        f"--cpus-per-task={asked['resources.cpus']}",
        f"--mem={flag_size(asked['resources.memory'])}",
    ]
    if "resources.time" in asked:
        options.append(f"--time={flag_time(asked['resources.time'])}")
    return "\n".join([nodes, *(f"#SBATCH {option}" for option in options)])
