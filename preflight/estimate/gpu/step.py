"""One rank's tensors in each phase of a training step."""

from typing import NamedTuple

from preflight.estimate.data import batch_bytes
from preflight.estimate.gpu import gradients, inference, optimizer, weights
from preflight.estimate.gpu.activations import Activations, activations, needs_seq_len
from preflight.estimate.gpu.companions import companions, resident_terms, running_terms
from preflight.estimate.gpu.network import network_activations
from preflight.estimate.gpu.plan import Plan
from preflight.estimate.terms import uncertain
from preflight.estimate.unmodelled import unbounded_parts, widened
from preflight.records.estimate import Estimate, Gap, Range, Term
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes

LOADING = "loading"
LOSS = "the loss"
BACKWARD = "the backward pass"
BACKWARD_END = "the end of the backward pass"
EMBEDDING = "the embedding's backward pass"
STEP = "optimizer step"
EVALUATION = "evaluation"
GENERATION = "generation"

# A trace sees no workspace of cuDNN or cuBLAS, and the script's loss may differ from the traced one.
TRACE_SPREAD = Range(0.8, 1, 1.15)
COMPILED_TRACE_SPREAD = Range(0.4, 1, 1.15)  # a trace runs uncompiled

NO_BATCH_SIZE = Gap("the batch", "set train.batch_size", "train.batch_size")
NO_SEQ_LEN = Gap("activations", "set train.seq_len", "train.seq_len")
NO_DIMENSIONS = Gap("activations", "point model.path at a config.json, or set model.factory and add --trace")
UNTRACED = Gap("activations", "add --trace")

Phases = dict[str, list[Term]]


class Phase(NamedTuple):
    """The tensors of one moment of a step."""

    lasting: list[Term]  # held through the whole step
    passing: list[Term]  # allocated and freed in every step


def estimate_step(job: Job, sizes: Sizes, machine: Machine | None = None) -> Estimate | None:
    """Estimate one rank's tensors alone, wherever they live."""
    plan = Plan.of(job, sizes, machine)
    if plan is None:
        return None
    phases, gaps = phases_of(plan, sizes)
    return Estimate.peak({name: phase.lasting + phase.passing for name, phase in phases.items()}, gaps)


def phases_of(plan: Plan, sizes: Sizes, card: int | None = None) -> tuple[dict[str, Phase], list[Gap]]:
    """Return every phase that can be the peak, and what could not be sized. `card` is the GPU's memory."""
    phases: dict[str, Phase] = {}
    gaps: list[Gap] = []
    for stage in plan.stages():
        found, gaps = _stage(stage, sizes, card)
        where = "" if stage.stage == "only" else f" on the {stage.stage} stage"
        for name, phase in found.items():
            lasting = widened(phase.lasting, plan.job, is_loading=name == LOADING)
            phases[name + where] = Phase(lasting, widened(phase.passing, plan.job))
    return phases, gaps + unbounded_parts(plan.job)


def _stage(plan: Plan, sizes: Sizes, card: int | None) -> tuple[dict[str, Phase], list[Gap]]:
    lasting = [*weights.weights(plan), *optimizer.optimizer_state(plan), *gradients.buckets(plan)]
    lasting += weights.average(plan)
    passing, gaps = _training(plan, sizes)

    others, unsized = companions(plan, sizes)
    for other in others:
        lasting += resident_terms(other)
        passing[f"the {other.title}'s pass"] = [*gradients.held_gradients(plan), *running_terms(other)]
    if evaluating := inference.evaluation_terms(plan):
        passing[EVALUATION] = evaluating
    gaps += unsized + inference.evaluation_gaps(plan)

    engine = inference.vllm_terms(plan, card)
    if engine and card is None:
        gaps.append(inference.NO_CARD)
    training = lasting if plan.job.generation.sleeps else lasting + engine
    phases = {name: Phase(training, terms) for name, terms in passing.items()}
    if whole := weights.whole_model(plan):
        phases[LOADING] = Phase(whole, [])
    if inference.generates(plan):
        phases[GENERATION] = Phase(lasting + engine, inference.generation_terms(plan))
    return phases, gaps


def _training(plan: Plan, sizes: Sizes) -> tuple[Phases, list[Gap]]:
    job, model = plan.job, plan.architecture
    whole, held = gradients.gradients(plan), gradients.held_gradients(plan)
    unsynced = gradients.unsynced_gradients(plan)
    starting = [*weights.gathered_weights(plan), *unsynced]
    ending = [*weights.gathered_weights(plan, is_forward_done=False), *unsynced]
    phases = {
        STEP: [*whole, *optimizer.step_temporaries(plan)],
        EMBEDDING: [*whole, *ending, *gradients.gradient_temporaries(plan)],
    }
    gaps = [] if job.train.batch_size else [NO_BATCH_SIZE]
    network = plan.model.network if plan.model else None
    if sizes.trace and (traced := _traced(job, sizes)):
        # Gradients grow as activations are freed, so some of both are held at once.
        grown = [term.resized(term.size * Range(0, sizes.trace.gradient_share, 1)) for term in whole]
        phases[BACKWARD] = [*(held or grown), *starting, traced]
    elif network and (measured := network_activations(plan, network)):
        grown = [term.resized(term.size * Range.up_to(1)) for term in whole]
        copies = weights.autocast_copies(plan) + weights.dequantized_weights(plan)
        phases[BACKWARD] = [*(held or grown), *starting, *copies, measured]
    elif model and (job.train.seq_len or not needs_seq_len(model)):
        found = activations(plan, model)
        phases |= _transformer_phases(plan, found, [*held, *starting], ending)
        phases[EMBEDDING] += found.outputs
    else:
        batch = batch_bytes(job, sizes)
        inputs = [batch._replace(name="input batch", low=0)] if batch else []
        phases[LOSS] = [*held, *starting, *weights.autocast_copies(plan), *inputs]
        gaps = [NO_SEQ_LEN, *gaps] if model else [UNTRACED if job.model.factory else NO_DIMENSIONS]
    return phases, gaps


def _transformer_phases(plan: Plan, found: Activations, starting: list[Term], ending: list[Term]) -> Phases:
    """Through the backward pass gradients grow and activations shrink steadily, so its peak is at one of its ends."""
    forward, copies = [*starting, *found.kept], weights.autocast_copies(plan)
    working = [*found.in_flight, *found.outputs, *weights.dequantized_weights(plan)]
    recomputed = found.one_layer if plan.job.train.activation_checkpointing else copies
    last_layer = [*map(uncertain, found.one_layer), *found.unfreed]
    return {
        LOSS: [*forward, *found.logits, *copies],
        BACKWARD: [*forward, *recomputed, *gradients.first_gradients(plan), *working],
        BACKWARD_END: [*gradients.layer_gradients(plan), *ending, *last_layer, *working],
    }


def _traced(job: Job, sizes: Sizes) -> Term | None:
    size = sizes.trace.activations_for(job) if sizes.trace else None
    if size is None:
        return None
    spread = COMPILED_TRACE_SPREAD if job.train.compile else TRACE_SPREAD
    if job.train.seq_len and not (job.train.padded and job.is_certain("train.seq_len")):
        spread = spread.uncertain()
    return Term.of("traced activations", "activations", spread * size)
