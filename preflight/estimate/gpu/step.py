"""One rank's tensors in each phase of a training step."""

from preflight.estimate.data import batch_bytes
from preflight.estimate.gpu import state
from preflight.estimate.gpu.activations import Activations, activations, needs_seq_len
from preflight.estimate.gpu.plan import Plan
from preflight.estimate.terms import possible
from preflight.estimate.unmodelled import unbounded_parts, widened
from preflight.records.estimate import Estimate, Gap, Range, Term
from preflight.records.job import Job
from preflight.records.sizes import Sizes

LOSS = "the loss"
BACKWARD = "the backward pass"
BACKWARD_END = "the end of the backward pass"
EMBEDDING = "the embedding's backward pass"
STEP = "optimizer step"

# A trace sees no workspace of cuDNN or cuBLAS, and the script's loss may differ from the traced one.
TRACE_RANGE = (0.8, 1.15)
COMPILED_TRACE_LOW = 0.4  # a trace runs uncompiled

NO_BATCH_SIZE = Gap("the batch", "set train.batch_size", "train.batch_size")
NO_SEQ_LEN = Gap("activations", "set train.seq_len", "train.seq_len")
NO_DIMENSIONS = Gap("activations", "point model.path at a config.json, or set model.factory and add --trace")
UNKNOWN_FAMILY = Gap("activations", "add --trace")

Phases = dict[str, list[Term]]


def estimate_step(job: Job, sizes: Sizes) -> Estimate | None:
    """One rank's tensors alone, wherever they live."""
    plan = Plan.of(job, sizes)
    if plan is None:
        return None
    lasting, phases, gaps = phases_of(plan, sizes)
    return Estimate.peak({name: lasting + terms for name, terms in phases.items()}, gaps)


def phases_of(plan: Plan, sizes: Sizes) -> tuple[list[Term], Phases, list[Gap]]:
    """What lasts through the step, and what each phase adds to it."""
    job, model = plan.job, plan.architecture
    lasting = [*state.weights(plan), *state.optimizer_state(plan), *state.buckets(plan)]
    gradients, held = state.gradients(plan), state.held_gradients(plan)
    running = [*state.gathered_weights(plan), *state.unsynced_gradients(plan)]
    phases = {
        STEP: [*gradients, *state.step_temporaries(plan)],
        EMBEDDING: [*gradients, *running, *state.gradient_temporaries(plan)],
    }
    gaps = [] if job.train.batch_size else [NO_BATCH_SIZE]
    if traced := _traced(job, sizes):
        # Gradients grow as activations are freed, so some of both are held at once.
        share = sizes.trace.gradient_share if sizes.trace else 0
        grown = [possible(term)._replace(expected=round(term.expected * share)) for term in gradients]
        phases[BACKWARD] = [*(held or grown), *running, traced]
    elif model and (job.train.seq_len or not needs_seq_len(model)):
        found = activations(plan, model, approximate=bool(sizes.model and sizes.model.approximate))
        phases |= _transformer_phases(plan, found, running)
        phases[EMBEDDING] += found.outputs
    else:
        batch = batch_bytes(job, sizes)
        inputs = [batch._replace(name="input batch", low=0)] if batch else []
        phases[LOSS] = [*held, *running, *state.autocast_copies(plan), *inputs]
        gaps = [NO_SEQ_LEN, *gaps] if model else [_no_dimensions(job, sizes)]
    phases = {name: widened(terms, job) for name, terms in phases.items()}
    return widened(lasting, job), phases, gaps + unbounded_parts(job)


def _transformer_phases(plan: Plan, found: Activations, running: list[Term]) -> Phases:
    """Through the backward pass gradients grow and activations shrink steadily, so its peak is at one of its ends."""
    forward, copies = [*state.held_gradients(plan), *running, *found.kept], state.autocast_copies(plan)
    one_layer = [term._replace(low=0) for term in found.one_layer]
    working = [*found.in_flight, *found.outputs, *state.dequantized_weights(plan)]
    is_recomputed = plan.job.train.activation_checkpointing
    return {
        LOSS: [*forward, *found.logits, *copies],
        BACKWARD: [*forward, *(found.one_layer if is_recomputed else copies), *state.first_gradients(plan), *working],
        BACKWARD_END: [*state.layer_gradients(plan), *running, *one_layer, *working],
    }


def _traced(job: Job, sizes: Sizes) -> Term | None:
    size = sizes.trace.activations_for(job) if sizes.trace else None
    if size is None:
        return None
    low = COMPILED_TRACE_LOW if job.train.compile else TRACE_RANGE[0]
    is_certain = not job.train.seq_len or (job.train.padded and job.is_certain("train.seq_len"))
    return Term.of("traced activations", "activations", Range.around(size, low * is_certain, TRACE_RANGE[1]))


def _no_dimensions(job: Job, sizes: Sizes) -> Gap:
    return UNKNOWN_FAMILY if job.model.factory or (sizes.model and sizes.model.approximate) else NO_DIMENSIONS
