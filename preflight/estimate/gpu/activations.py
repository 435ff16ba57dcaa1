"""Memory that follows the batch, for a transformer whose dimensions are known."""

from math import prod
from typing import NamedTuple

from preflight.estimate.gpu import layer, logits
from preflight.estimate.gpu.batch import Batch, batches_in_flight, micro_batch
from preflight.estimate.gpu.kernels import Kernels, Variants
from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.estimate.parameters import layer_count, trained_layer_share
from preflight.records.estimate import Gap, Range, Term
from preflight.records.model import Architecture, Layers, Part

LAYER_SPREAD = Range(0.99, 1, 1.08)  # transformers' layers are within 1%; other libraries' keep a tensor or two more
COMPILED_SPREAD = Range(0.8, 1, 1.08)  # the compiler chooses what to recompute
OFFLOADED_LAYERS = Range(0, 2, 4)  # that are on their way to or from RAM
TYPICAL_IMAGE_TOKENS = 1024  # in the language model, where a tower takes any size

SEQUENCE_PARALLEL = Gap(
    "whether sequence parallelism is on", "set train.sequence_parallel to true or false", "train.sequence_parallel"
)
FSDP_VERSION = Gap("the version of FSDP", "set train.fsdp_version to 1 or 2", "train.fsdp_version")
IMAGE_TOKENS = Gap("how many tokens of a sample are images")
RECURRENT_KERNELS = Gap("whether the recurrent layers have fused kernels", "set train.attention to flash if they do")


class Activations(NamedTuple):
    """The terms that follow the batch, by when they are held."""

    kept: list[Term]  # from the forward pass
    logits: list[Term]  # while the loss is computed and differentiated
    outputs: list[Term]  # the logits alone, which a script may hold through the backward pass
    one_layer: list[Term]  # what a single layer keeps, or recomputes
    in_flight: list[Term]  # gradients of activations, inside one layer
    unfreed: list[Term]  # what the backward pass no longer needs and still holds
    offloaded: list[Term]  # what waits in RAM


class _Stack(NamedTuple):
    """One sample in one layer of a stack, in bytes."""

    repeats: int
    stream: Range  # its input
    whole: Range  # all that the layer needs for its backward pass, scores aside
    scores: Range
    kept: Range  # the part of `whole` that outlives the forward pass
    in_flight: Range


def needs_seq_len(model: Architecture) -> bool:
    """Say whether the length of a sample is the job's to choose."""
    return any(stack.tokens is None for stack in model.stacks)


def tokens_of(plan: Plan, model: Architecture, layers: Layers) -> float:
    """Return how many tokens of one sample pass through these layers on one rank."""
    shape = plan.job.model.input_shape
    if layers.tokens and shape and model.input_values and not model.logits:  # an image of another size
        return layers.tokens * prod(shape) / model.input_values
    return (layers.tokens or plan.job.train.seq_len or 1) / plan.ranks.context


def activations(plan: Plan, model: Architecture) -> Activations:
    """Return what a training step holds for its batch."""
    job = plan.job
    variants = Variants.of(plan, model, trains_base=not plan.has_adapters and "language" not in job.model.frozen)
    batch = Batch.of(plan, micro_batch(plan), needs_seq_len(model))
    if plan.ranks.tensor > 1 and job.train.sequence_parallel is None:
        batch = batch._replace(unknown=batch.unknown or SEQUENCE_PARALLEL)
    stacks = [_stack(plan, variants, layers, tokens_of(plan, model, layers)) for layers in model.stacks]
    tokens = tokens_of(plan, model, model.stacks[-1])

    def term(name: str, sample: Range) -> Term:
        return batch.term(name, "activations", sample, tokens)

    share = _kept_share(plan, model)
    kept = Range.total(stack.kept * stack.repeats for stack in stacks) * share + _outside_layers(variants, tokens)
    scores = Range()
    if not job.train.activation_checkpointing:
        scores = Range.total(stack.scores * stack.repeats for stack in stacks) * share
    offloaded = []
    if job.train.activation_offload and job.uses_cuda:
        offloaded = [term("offloaded activations", kept + scores)]
        staying = OFFLOADED_LAYERS / max(layer_count(model), OFFLOADED_LAYERS.high)
        kept, scores = kept * staying, scores * staying
    if not scores.expected:  # not worth a line of their own
        kept, scores = kept + scores, Range()
    loss = logits.loss_bytes(plan, model) * tokens
    held_logits = Range.up_to(min(loss.high, tokens * model.logits * plan.compute_bytes / plan.ranks.tensor))
    kept_term = term("activations", kept)
    if job.train.attention != "flash" and any(layers.state_width for layers in model.stacks):
        kept_term = kept_term._replace(unknown=RECURRENT_KERNELS)
    return Activations(
        kept=[kept_term, term("attention scores", scores), *_towers(plan, batch)],
        logits=[
            batch.term("logits", "logits", loss, tokens),
            *logits.chunk_terms(plan, model, batch.rows.high * tokens),
        ],
        outputs=[] if job.train.loss == "fused" else [batch.term("logits", "logits", held_logits)],
        one_layer=[term("one layer's activations", Range.largest(stack.whole + stack.scores for stack in stacks))],
        in_flight=[term("activation gradients", Range.largest(stack.in_flight for stack in stacks))],
        unfreed=_unfreed(plan, batch, stacks, tokens),
        offloaded=offloaded,
    )


def inference_bytes(plan: Plan, model: Architecture) -> Range:
    """Return the most that one sample holds in a forward pass without gradients, logits aside."""
    variants = Variants.of(plan, model, trains_base=False)
    sizes = []
    for layers in model.stacks:
        tokens = tokens_of(plan, model, layers)
        sizes.append(layer.without_gradients(layers, variants.expected, tokens) * tokens)
    return Range.around(max(sizes), low=0, high=1.5)


def cache_bytes(plan: Plan, model: Architecture) -> float:
    """Return the keys and values that generation caches for one sample."""
    values = sum(2 * layers.repeats * layers.key_width * tokens_of(plan, model, layers) for layers in model.stacks)
    return values * plan.compute_bytes / plan.ranks.tensor / plan.ranks.pipeline


def _kept_share(plan: Plan, model: Architecture) -> Range:
    """How many times a rank holds each layer's activations. Nothing is kept below the first layer that trains."""
    share = batches_in_flight(plan) / plan.ranks.pipeline
    trained = trained_layer_share(plan.job, model)
    if trained < 1:  # unless the embeddings train, or ask for gradients on behalf of checkpointing
        return share * Range(0, trained, 1)
    if not plan.has_adapters and plan.job.model.trainable_params and plan.frozen:
        return share.uncertain()
    return share


def _outside_layers(variants: Variants, tokens: float) -> Range:
    """One sample's input, and a norm with its output: after the last layer, and after the embedding of an encoder."""
    kernels = variants.expected
    model, norms = kernels.model, 1
    if model.stacks[-1].cross_attention:
        norms = 4
    elif model.masked and model.logits:
        norms = 3
    read = kernels.product if kernels.trains_base else 0
    size = norms * tokens * model.hidden * (layer.norm_bytes(kernels) + read) / kernels.stream_ranks
    return Range.around(size + model.input_values * read, low=0)


def _stack(plan: Plan, variants: Variants, layers: Layers, tokens: float) -> _Stack:
    train, usual = plan.job.train, variants.expected
    model = usual.model
    spread = COMPILED_SPREAD if train.compile else LAYER_SPREAD
    whole = variants.range(lambda kernels: layer.kept(layers, kernels)) * spread * tokens
    source = 0.0
    if layers.cross_attention:  # its keys and values are as long as the source, and the target may be short
        source = tokens_of(plan, model, model.stacks[0])
        whole = (whole + Range.exact(max(source - tokens, 0) * 2 * layers.key_width * usual.product)).uncertain()
    if layers.state_width and train.attention != "flash":  # without its fused kernel, a scan writes its states out
        whole += Range.up_to(tokens * layers.state_width * FP32)
    scores = _scores(plan, variants, layers) * spread * (tokens * (tokens * plan.ranks.context + source))
    stream = variants.range(lambda kernels: model.hidden * kernels.stream / kernels.stream_ranks) * tokens
    kept = whole
    if train.activation_checkpointing == "selective":  # other trainers checkpoint every other layer
        expected = min(stream.expected + tokens * layer.selectively_kept(layers, usual), whole.expected)
        most = whole.high if plan.has_own_master else (stream.high + whole.high + scores.high) / 2
        kept = Range(stream.low, expected, max(expected, most))
    elif train.activation_checkpointing:
        kept = stream
    keys = max(tokens * plan.ranks.context, source)
    most = max(layer.gradients_in_flight(layers, kernels, keys) for kernels in (usual, variants.high))
    least = layer.least_in_flight(layers, usual._replace(loops_experts=True))
    in_flight = Range(least, least if plan.is_unsloth else layer.gradients_in_flight(layers, usual, keys), most)
    return _Stack(layers.repeats, stream, whole, scores, kept, in_flight * tokens)


def _scores(plan: Plan, variants: Variants, layers: Layers) -> Range:
    """The bytes that a pair of tokens keeps."""
    train, usual = plan.job.train, variants.expected
    if not layers.heads or (train.attention == "flash" and not usual.eager):
        return Range()
    if train.autocast and plan.job.uses_cuda:  # it may widen the softmax even where the weights are cast
        variants = variants._replace(high=variants.high._replace(widens=True))
    size = variants.range(lambda kernels: layer.score_bytes(layers, kernels))
    if usual.eager:
        is_certain = train.attention == "eager" and not train.compile and not layers.cross_attention
        return size if is_certain else size.uncertain()
    if _falls_back(plan, usual, layers):
        return size.uncertain()
    if usual.model.sdpa == "lately":
        return Range.up_to(size.high)
    return Range.up_to(usual.product)  # each layer keeps the mask of a padded batch


def _falls_back(plan: Plan, kernels: Kernels, layers: Layers) -> bool:
    """CUDA has no fused fp32 kernel for grouped keys."""
    return plan.job.uses_cuda and kernels.product != HALF and layers.key_width < layers.query_width


def _unfreed(plan: Plan, batch: Batch, stacks: list[_Stack], tokens: float) -> list[Term]:
    """With frozen layers and transformers 4's reentrant checkpoints, FSDP1 ends up with every layer's input twice."""
    version = plan.job.train.fsdp_version
    if plan.strategy != "fsdp" or not (plan.has_adapters and plan.job.train.activation_checkpointing):
        return []
    if version == 2 or plan.is_at_least("transformers", 5):
        return []
    inputs = Range.total(stack.stream * stack.repeats for stack in stacks)
    term = batch.term("layer inputs that FSDP1 holds", "activations", (inputs * 2).uncertain(), tokens)
    return [term._replace(unknown=term.unknown if version else FSDP_VERSION)]


def _towers(plan: Plan, batch: Batch) -> list[Term]:
    parts = plan.model.parts if plan.model and plan.stage != "last" else ()
    return [_tower(plan, batch, part, part.architecture) for part in parts if part.architecture]


def _tower(plan: Plan, batch: Batch, part: Part, model: Architecture) -> Term:
    """A sample has perhaps no image, usually one, and at most as many as fill its length."""
    layers, most = model.stacks[0], (plan.job.train.seq_len or 1) * part.merge
    image = layers.tokens or min(TYPICAL_IMAGE_TOKENS * part.merge, most)
    variants = Variants.of(plan, model, trains_base=not plan.has_adapters)
    passing = Range.exact(layer.without_gradients(layers, variants.expected, image))
    if part.name not in plan.job.model.frozen:
        stack = _stack(plan, variants, layers, image)
        scores = Range() if plan.job.train.activation_checkpointing else stack.scores
        kept = (stack.kept + scores) * layer_count(model) / image
        if plan.has_adapters:  # most trainers leave a tower without adapters
            kept = Range.up_to(kept.high)
        passing = Range.largest([passing, kept])
    size = passing * Range(0, image, max(image, most))
    return batch.term(f"{part.name} tower's activations", "activations", size, image)._replace(unknown=IMAGE_TOKENS)
