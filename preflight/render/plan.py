"""A plan as a table, as JSON or as Markdown."""

from math import ceil
from typing import Any, TextIO

from preflight.records.estimate import Estimate
from preflight.records.plan import Offer, RentalPlan
from preflight.records.result import Fix
from preflight.records.units import GiB, size_text
from preflight.render import words
from preflight.render.stream import write

SCHEMA = 1
HEADROOM = 1.1  # for the page cache, and for what else runs on a node

_HEADER = ("GPUs", "needs", "batch", "RAM", "shm", "what to change")
_LEGEND = "needs: per GPU. batch: the largest that fits. RAM and shm: what to ask for, per node."


def print_plan(plan: RentalPlan, stream: TextIO, format: str) -> None:
    """Write a plan in one of the three formats."""
    if format == "json":
        from preflight.render.json_report import json_text

        write(stream, json_text(_data(plan)))
    elif format == "markdown":
        write(stream, _markdown(plan))
    else:
        _print_table(plan, stream)


def _gib_to_ask(estimate: Estimate | None) -> int:
    return max(1, ceil(estimate.sized_high * HEADROOM / GiB)) if estimate else 1


def _data(plan: RentalPlan) -> dict[str, Any]:
    options = [
        {
            "gpu": offer.card.name,
            "count": offer.count,
            "batch_size": offer.batch_size,
            "set": dict(offer.set),
            "changes": list(offer.changes),
            "gpu_memory": offer.gpu.expected,
            "memory": _gib_to_ask(offer.host) * GiB,
            "shm": _gib_to_ask(offer.shm) * GiB,
        }
        for offer in plan.offers
    ]
    return {"schema": SCHEMA, "options": options, "notes": _notes(plan)}


def _row(offer: Offer) -> tuple[str, ...]:
    def to_ask(estimate: Estimate | None) -> str:
        return f"{_gib_to_ask(estimate)}{'+' if estimate and estimate.gaps else ''} GiB"

    return (
        f"{offer.count} × {offer.card.name}",
        size_text(offer.gpu.expected),
        str(offer.batch_size),
        to_ask(offer.host),
        to_ask(offer.shm),
        ", ".join(offer.changes) or "nothing",
    )


def _notes(plan: RentalPlan) -> list[str]:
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
    if plan.offers:
        host = plan.offers[0].host
        if left_out := [*host.uncounted, *(gap.what for gap in host.gaps)]:
            notes.append(f"not counted in the RAM: {' and '.join(dict.fromkeys(left_out))}")
    return notes


def _fixes(plan: RentalPlan) -> list[Fix]:
    if plan.is_sized:
        return []
    cures = dict.fromkeys(gap.cure for gap in plan.unknowns if gap.key) or ["set model.path or model.params"]
    return [Fix("measure it once, and plan again", paste=plan.measure_command), *map(Fix, cures)]


def _print_table(plan: RentalPlan, stream: TextIO) -> None:
    from preflight.render.page import Page

    with Page(stream) as page:
        page.grid([[("preflight", "bold"), f"what to rent{words.origin_of(plan.job, plan.measurement)}"]])
        page.line()
        if plan.offers:
            page.grid([[(title, "dim") for title in _HEADER], *map(_row, plan.offers)], indent=2, right=(1, 2, 3, 4))
            page.line()
            page.paragraph((_LEGEND, "dim"), indent=2)
        for note in _notes(plan):
            page.paragraph(note, indent=2)
        page.fixes(_fixes(plan))


def _markdown(plan: RentalPlan) -> str:
    from preflight.render.markdown import escape, fix_blocks, table

    blocks = [f"## preflight: what to rent{escape(words.origin_of(plan.job, plan.measurement))}"]
    if plan.offers:
        blocks += [table(_HEADER, map(_row, plan.offers)), _LEGEND]
    return "\n\n".join([*blocks, *map(escape, _notes(plan)), *fix_blocks(_fixes(plan))]) + "\n"
