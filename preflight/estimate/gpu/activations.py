"""Memory that follows the batch, for a transformer whose dimensions are known."""

from typing import NamedTuple

from preflight.estimate.gpu import layer
from preflight.estimate.gpu.layer import Kernels
from preflight.estimate.gpu.logits import logit_bytes
from preflight.estimate.gpu.plan import HALF, Plan
from preflight.records.estimate import Kind, Term
from preflight.records.model import Architecture, Layers
from preflight.records.units import plural, size_text

# Ways to write the same layer differ by this much: litgpt's RMS norm keeps one more fp32 tensor than transformers'.
LAYER_RANGE = (0.9, 1.15)
APPROXIMATE_RANGE = (0.5, 2.0)  # the layers of an unknown family, or those beside a vision tower

Bounds = tuple[float, float, float]  # low, expected and high


class Activations(NamedTuple):
    kept: list[Term]  # from the forward pass
    logits: list[Term]  # while the loss is computed and differentiated
    outputs: list[Term]  # the logits alone, which a script may hold through the backward pass
    one_layer: list[Term]  # what a single layer keeps, or recomputes
    in_flight: list[Term]  # gradients of activations, inside one layer


class _Stack(NamedTuple):
    """One sample in one layer of a stack, in bytes."""

    repeats: int
    whole: Bounds  # all that the layer needs for its backward pass, scores aside
    scores: Bounds
    kept: Bounds  # the part that outlives its forward pass
    in_flight: Bounds


def needs_seq_len(model: Architecture) -> bool:
    return any(stack.tokens is None for stack in model.stacks)


def activations(plan: Plan, model: Architecture, approximate: bool) -> Activations:
    job, kernels = plan.job, Kernels.of(plan, model)
    batch, tokens = job.train.batch_size or 1, job.train.seq_len or 1
    stacks = [_stack(plan, layers, kernels, tokens) for layers in model.stacks]
    low, high = APPROXIMATE_RANGE if approximate else (1, 1)
    low *= _is_certain(plan, model)
    length = model.stacks[-1].tokens or tokens

    def term(name: str, sample: Bounds) -> Term:
        least, expected, most = (batch * size for size in sample)
        kind: Kind = "logits" if name == "logits" else "activations"
        formula = f"{batch:,} × {plural(length, 'token')} × {size_text(sample[1] / length)}"
        return Term(
            name, round(least * low), round(expected), round(most * high), formula if expected else "", kind=kind
        )

    outer = _outside_layers(kernels, length)
    kept = _total([(1, (0, outer, outer)), *((one.repeats, one.kept) for one in stacks)])
    scores = _total([(0 if job.train.activation_checkpointing else one.repeats, one.scores) for one in stacks])
    if not scores[1]:  # not worth a line of their own
        kept, scores = _total([(1, kept), (1, scores)]), (0, 0, 0)
    least, expected, most = (tokens * model.logits * size for size in logit_bytes(plan, model))
    # An encoder's head is usually replaced to fine-tune it, and a translation may be far shorter than its source.
    is_optional = model.masked or model.stacks[-1].cross_attention
    return Activations(
        kept=[term("activations", kept), term("attention scores", scores)],
        logits=[term("logits", (0 if is_optional else least, expected, most))],
        outputs=[term("logits", (0, 0, tokens * model.logits * kernels.product))],
        one_layer=[
            term("one layer's activations", _largest([_total([(1, one.whole), (1, one.scores)]) for one in stacks]))
        ],
        in_flight=[term("activation gradients", _largest([one.in_flight for one in stacks]))],
    )


def _outside_layers(kernels: Kernels, tokens: int) -> int:
    """One sample's input, and a norm with its output: after the last layer, and after the embedding of an encoder."""
    model = kernels.model
    norms = 4 if model.stacks[-1].cross_attention else 3 if model.masked and model.logits else 1
    each = layer.norm_bytes(kernels) + kernels.product * kernels.trains_base
    return norms * tokens * model.hidden * each + model.input_values * kernels.product * kernels.trains_base


def _is_certain(plan: Plan, model: Architecture) -> bool:
    """Batches may be shorter than their cap, and nothing is kept below the first layer that trains."""
    job = plan.job
    is_full_length = not needs_seq_len(model) or (job.train.padded and job.is_certain("train.seq_len"))
    return is_full_length and (plan.has_adapters or not plan.frozen) and not plan.is_guessed


def _stack(plan: Plan, layers: Layers, kernels: Kernels, seq_len: int) -> _Stack:
    train = plan.job.train
    tokens = layers.tokens or seq_len
    source = (kernels.model.stacks[0].tokens or seq_len) if layers.cross_attention else 0
    leanest, plainest = kernels._replace(compiled=True, repeats_keys=False), kernels._replace(compiled=False)
    low, high = (0 if layers.cross_attention else LAYER_RANGE[0]), LAYER_RANGE[1]
    # The keys and values of cross-attention are as long as the source.
    longer = max(source - tokens, 0) * 2 * layers.key_width * kernels.product
    whole = (
        tokens * layer.kept(layers, leanest) * low,
        tokens * layer.kept(layers, kernels) + longer,
        (tokens * layer.kept(layers, plainest) + longer) * high,
    )
    scores = _scores(plan, layers, kernels, tokens * (tokens + source), low)
    stream = tokens * kernels.model.hidden * kernels.stream
    if train.activation_checkpointing == "selective":  # other trainers checkpoint every other layer
        expected = min(stream + tokens * layer.selectively_kept(layers, kernels), whole[1])
        kept = (stream * low, expected, max(expected, (stream + whole[2] + scores[2]) / 2))
    else:
        kept = (stream * low, stream, stream) if train.activation_checkpointing else whole
    in_flight = tokens * layer.gradients_in_flight(layers, kernels, max(tokens, source))
    return _Stack(layers.repeats, whole, scores, kept, (0, in_flight, in_flight * high))


def _scores(plan: Plan, layers: Layers, kernels: Kernels, pairs: int, low: float) -> Bounds:
    size = pairs * layer.score_bytes(layers, kernels)
    most = pairs * layer.score_bytes(layers, kernels._replace(compiled=False))
    attention = plan.job.train.attention
    if kernels.eager:
        is_certain = attention == "eager" and not kernels.compiled
        return pairs * layers.heads * kernels.product * low * is_certain, size, most * LAYER_RANGE[1]
    if attention == "flash":
        return 0, 0, 0
    # CUDA has no fused fp32 kernel for grouped keys. Otherwise each layer keeps the mask of a padded batch.
    falls_back = plan.job.uses_cuda and kernels.product != HALF and layers.key_width < layers.query_width
    return 0, 0, most if falls_back or kernels.model.sdpa == "lately" else pairs * kernels.product


def _total(parts: list[tuple[int, Bounds]]) -> Bounds:
    low, expected, high = (sum(count * sizes[bound] for count, sizes in parts) for bound in range(3))
    return low, expected, high


def _largest(parts: list[Bounds]) -> Bounds:
    low, expected, high = (max(sizes[bound] for sizes in parts) for bound in range(3))
    return low, expected, high
