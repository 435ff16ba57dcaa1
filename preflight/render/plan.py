"""A plan as a table, as JSON or as Markdown."""

from string import ascii_uppercase
from typing import Any, TextIO

from preflight.records.job import Job
from preflight.records.plan import SAMPLES, Offer, RentalPlan
from preflight.records.result import Fix
from preflight.records.units import GiB, duration_text, plural, size_text
from preflight.render import words
from preflight.render.stream import write

SCHEMA = 1

_LEGEND = "needs: a GPU. batch: × accumulation. RAM, shm: a node. disk: the checkpoints."
_TEXT_COLUMNS = ("GPUs", "setup", "what else to change")

Table = list[tuple[str, ...]]  # its first row is its header


def print_plan(plan: RentalPlan, stream: TextIO, format: str) -> None:
    """Write a plan in one of the three formats."""
    if format == "json":
        from preflight.render.json_report import json_text

        write(stream, json_text(_data(plan)))
    elif format == "markdown":
        write(stream, _markdown(plan))
    else:
        _print_table(plan, stream)


def _data(plan: RentalPlan) -> dict[str, Any]:
    options = [
        {
            "gpu": offer.card.name,
            "count": offer.count,
            "batch_size": offer.batch_size,
            "set": dict(offer.set),
            "changes": [*_batching(plan.job, offer), *offer.changes],
            "gpu_memory": offer.gpu.expected,
            "memory": offer.memory,
            "shm": offer.shm,
            "cpus": offer.cpus,
            "disk": offer.disk,
            "step_seconds": offer.time and offer.time.step.expected,
            "seconds": offer.seconds,
            "cost": offer.cost(offer.seconds),
            "paste": offer.paste,
        }
        for offer in plan.offers
    ]
    return {"schema": SCHEMA, "options": options, "notes": _notes(plan)}


def _batching(job: Job, offer: Offer) -> list[str]:
    batch, steps = offer.job.train.batch_size or 1, offer.job.train.grad_accum
    if (batch, steps) == (job.train.batch_size or 1, job.train.grad_accum):
        return []
    return [f"batch {batch} × {plural(steps, 'step')}"]


def _tables(plan: RentalPlan) -> tuple[Table, Table]:
    """Return the cards and their setups. Cards with the same figures share a row, and so do setups."""
    letters: dict[tuple[str, ...], str] = {}
    rows: dict[tuple[Any, ...], list[Offer]] = {}
    for offer in plan.offers:
        letter = letters.setdefault(_setup(offer), ascii_uppercase[len(letters) % 26] * (1 + len(letters) // 26))
        rows.setdefault((offer.count, *_figures(offer), letter), []).append(offer)
    cards: Table = [("GPUs", "needs", "batch", "time", "GPU-hours", "cost", "setup")]
    for (count, *figures), offers in rows.items():
        names = ", ".join(offer.card.name for offer in offers)
        cards.append((f"{count} × {names}", size_text(max(offer.gpu.expected for offer in offers)), *figures))
    setups: Table = [("setup", "RAM", "shm", "disk", "what else to change")]
    setups += [(letter, *setup) for setup, letter in letters.items()]
    if len(letters) == 1:
        cards, setups = [row[:-1] for row in cards], [row[1:] for row in setups]
    return _without_empty_columns(cards), _without_empty_columns(setups)


def _figures(offer: Offer) -> tuple[str, ...]:
    train, seconds = offer.job.train, offer.compared_seconds
    batch = f"{train.batch_size} × {train.grad_accum}" if train.batch_size else ""
    if seconds is None:
        return batch, "", "", ""
    cost = offer.cost(seconds)
    return (
        batch,
        duration_text(seconds),
        _amount(offer.count * seconds / 3600, 1),
        "" if cost is None else _amount(cost, 2),
    )


def _amount(number: float, decimals: int) -> str:
    if number < 0.1:
        return f"{number:.1g}" if number >= 0.001 else "0"
    return f"{number:,.{decimals if number < 10 else 0}f}"


def _setup(offer: Offer) -> tuple[str, ...]:
    return (
        f"{offer.memory // GiB:,} GiB",
        f"{offer.shm // GiB:,} GiB",
        size_text(offer.disk) if offer.disk else "",
        ", ".join(offer.changes) or "nothing",
    )


def _without_empty_columns(table: Table) -> Table:
    columns = [column for column in zip(*table, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))


def _notes(plan: RentalPlan) -> list[str]:
    if _runs_on_the_cpu(plan):
        return ["the job runs on the CPU, so it needs no GPU"]
    if not plan.is_sized:
        unknown = " and ".join(dict.fromkeys(gap.what for gap in plan.unknowns)) or "the model"
        return [f"could not size {unknown}, so there is nothing to plan with"]
    by_reason: dict[str, list[str]] = {}
    for card, reason in plan.unfit.items():
        model = card.title.removeprefix("NVIDIA ").removeprefix("GeForce ")
        by_reason.setdefault(reason.replace(model, "card"), []).append(card.name)
    notes = [f"ruled out: {', '.join(names)} ({reason})" for reason, names in by_reason.items()]
    if plan.too_small:
        names = ", ".join(card.name for card in plan.too_small)
        notes.append(f"too small, short of offloading, adapters or shorter sequences: {names}")
    if plan.unconfirmed:
        names = ", ".join(card.name for card in plan.unconfirmed)
        notes.append(f"likely to hold the job as it is, which `measure --gpu NAME` would confirm: {names}")
    if plan.offers and plan.offers[0].left_out:
        notes.append(f"not counted in the RAM: {' and '.join(plan.offers[0].left_out)}")
    return _notes_on_time(plan) + notes


def _runs_on_the_cpu(plan: RentalPlan) -> bool:
    return not plan.is_sized and plan.job.launch.device == "cpu"


def _notes_on_time(plan: RentalPlan) -> list[str]:
    times = [offer.time for offer in plan.offers if offer.time]
    if not times:
        return ["the time of a step is not known: measure the job, and plan again"] if plan.offers else []
    notes = [f"the times are rough: {doubt}" for doubt in times[0].doubts]
    if times[0].total is None:
        unit = "samples" if plan.offers[0].job.train.batch_size else "batches"
        notes.append(f"the times are for {SAMPLES:,} {unit}; for the whole run's, --set train.steps=N")
    elif len({offer.samples_per_step for offer in plan.offers}) > 1 and len({time.steps for time in times}) == 1:
        notes.append("all rows take as many steps, so those with more GPUs go through more samples")
    return notes


def _to_paste(plan: RentalPlan) -> Fix:
    offer = plan.offers[0]
    others = "; --gpu NAME gives them for another card" if len(plan.offers) > 1 else ""
    return Fix(f"the lines for {offer.count} × {offer.card.name}{others}", paste=offer.paste)


def _fixes(plan: RentalPlan) -> list[Fix]:
    if plan.is_sized:
        return []
    if _runs_on_the_cpu(plan):
        return [Fix("have it train on a GPU, and plan again")]
    cures = dict.fromkeys(gap.cure for gap in plan.unknowns if gap.key) or ["set model.path or model.params"]
    return [Fix("measure it once, and plan again", paste=plan.measure_command), *map(Fix, cures)]


def _print_table(plan: RentalPlan, stream: TextIO) -> None:
    from preflight.render.page import Page

    with Page(stream) as page:
        page.grid([[("preflight", "bold"), f"what to rent{words.origin_of(plan.job, plan.measurement)}"]])
        page.line()
        if plan.offers:
            for header, *rows in _tables(plan):
                right = [at for at, title in enumerate(header) if title not in _TEXT_COLUMNS]
                page.grid([[(title, "dim") for title in header], *rows], indent=2, right=right)
                page.line()
            page.paragraph((_LEGEND, "dim"), indent=2)
        for note in _notes(plan):
            page.paragraph(note, indent=2)
        page.fixes(_fixes(plan))
        if plan.offers:
            chosen = _to_paste(plan)
            page.line()
            page.paragraph((chosen.text, "bold"), indent=2)
            for line in chosen.paste.splitlines():
                page.line("    ", (line, "cyan"))


def _markdown(plan: RentalPlan) -> str:
    from preflight.render.markdown import code_block, escape, fix_blocks, table

    blocks = [f"## preflight: what to rent{escape(words.origin_of(plan.job, plan.measurement))}"]
    if plan.offers:
        blocks += [*(table(header, rows) for header, *rows in _tables(plan)), _LEGEND]
    blocks += [*map(escape, _notes(plan)), *fix_blocks(_fixes(plan))]
    if plan.offers:
        chosen = _to_paste(plan)
        blocks += [escape(chosen.text), code_block(chosen.paste)]
    return "\n\n".join(blocks) + "\n"
