"""Choosing the GPUs that the script gets: this machine's, or virtual ones like those of the machine being judged."""

from dataclasses import replace
from typing import NamedTuple

from preflight import engine
from preflight.estimate.gpu.overhead import context_term, nccl_terms
from preflight.records.cards import CardChoice, find_card, parse_choice
from preflight.records.context import Context
from preflight.records.gpu import Gpu
from preflight.runner import virtual_gpu
from preflight.runner.spec import Hardware

USUAL_CARD = "H100"


class HardwareChoice(NamedTuple):
    """What the script gets, and what the report has to say of that."""

    hardware: Hardware
    assumed: CardChoice | None = None  # the cards, where nothing named any
    lacking: str | None = None  # why there is no virtual GPU, although one is wanted


def choose_hardware(facts: engine.Facts, wants_virtual: bool) -> HardwareChoice:
    """Take this machine's GPUs if it is the one being judged and has any, and otherwise virtual ones."""
    ctx = engine.context_of(facts)
    if ctx.job.launch.device == "cpu" or (facts.request.machine and ctx.machine.gpus == ()):
        return HardwareChoice(Hardware("none"))
    is_here = ctx.is_local and not ctx.runs_elsewhere
    if is_here and not wants_virtual and (_has_usable_gpu(ctx) or ctx.machine.accelerator == "amd"):
        return HardwareChoice(Hardware("real", ctx.machine.visible_gpus or ()))
    if lacking := virtual_gpu.why_unavailable():
        return HardwareChoice(Hardware("none"), lacking=lacking)
    assumed = None
    if not any(gpu.memory or gpu.name for gpu in ctx.machine.visible_gpus or ()):
        asked = find_card(ctx.job.resources.gpu or "")
        assumed = CardChoice(asked, None) if asked else parse_choice(USUAL_CARD)
        ctx = engine.context_of(with_cards(facts, assumed))
    overhead = sum(term.expected for term in (context_term(ctx.machine), *nccl_terms(ctx.job.on_gpu())))
    cpus = None if is_here or not ctx.machine.cpus else max(round(ctx.machine.cpus), 1)
    return HardwareChoice(Hardware("virtual", _all_gpus(ctx), overhead, cpus), assumed)


def with_cards(facts: engine.Facts, cards: CardChoice) -> engine.Facts:
    """Return the facts as if `--gpu` had named these cards."""
    return facts._replace(request=replace(facts.request, gpu=cards))


def _has_usable_gpu(ctx: Context) -> bool:
    return bool(ctx.machine.visible_gpus) and ctx.machine.torch.flavour != "cpu"


def _all_gpus(ctx: Context) -> tuple[Gpu, ...]:
    """The job's own `CUDA_VISIBLE_DEVICES` picks among all cards. They are idle: the check weighs other processes."""
    gpus = ctx.machine.gpus if "CUDA_VISIBLE_DEVICES" in ctx.job.launch.env else ctx.machine.visible_gpus
    return tuple(replace(gpu, free=None) if gpu.memory else gpu for gpu in gpus or ())
