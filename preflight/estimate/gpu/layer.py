"""What autograd keeps of one transformer layer, operator by operator. Sizes are bytes per token, on one rank."""

from functools import lru_cache

from preflight.estimate.gpu.kernels import Kernels
from preflight.estimate.gpu.plan import FP32
from preflight.records.model import Layers, Linear

# Tensors that an activation function keeps where transformers writes it out in Python. A built-in one keeps its input.
_ACTIVATION_TENSORS = {"gelu_new": 4, "gelu_fast": 7, "gelu_python": 3, "quick_gelu": 2, "relu": 0}
_NORMED_INPUT = dict.fromkeys(("q", "k", "v", "qkv", "mix_in"), "attention")
_NORMED_INPUT |= dict.fromkeys(("gate", "up", "gate_up"), "mlp")
MIXER_TENSORS = 2  # of a recurrent mixer's projected input: as it comes, and after the convolution


@lru_cache(maxsize=64)  # a search over batch sizes asks again and again
def kept(layers: Layers, kernels: Kernels) -> float:
    """Return what lasts from the forward pass until the backward pass, without attention scores."""
    on_stream = layers.normed_width * norm_bytes(kernels) + layers.dropout_width * kernels.mask
    inside = _attention(layers, kernels)
    for linear in layers.linears:
        if linear.role == "down":
            inside += _mlp(linear, layers, kernels)
        elif linear.role == "mix_in":
            inside += MIXER_TENSORS * linear.outputs * kernels.output
    return on_stream / kernels.stream_ranks + inside / kernels.tensor_ranks + _linear_inputs(layers, kernels)


def norm_bytes(kernels: Kernels) -> int:
    """RMS norm is written out in Python: it keeps its input in fp32, and the scaled input for its weight's gradient."""
    if kernels.fused_norms:
        return kernels.stream
    if kernels.model.norm == "layer":
        return kernels.normed
    if not kernels.trains_base:
        return FP32
    return FP32 + (FP32 if kernels.model.norm == "rms32" else kernels.stream)


def _attention(layers: Layers, kernels: Kernels) -> float:
    keys = layers.query_width if kernels.repeats_keys or kernels.eager else layers.key_width
    values = layers.query_width + 2 * keys
    if not kernels.eager:  # a fused kernel also keeps its output
        values += layers.query_width
    return values * kernels.product * (2 if layers.cross_attention else 1)


def _linear_inputs(layers: Layers, kernels: Kernels) -> float:
    """A weight's gradient needs the layer's input. Layers that read one tensor unconverted share it."""
    own, shared = 0.0, {}
    read = kernels.product if kernels.trains_base else kernels.adapter_input
    for linear in layers.linears:
        is_normed = linear.role in _NORMED_INPUT
        source = _NORMED_INPUT.get(linear.role, linear.role)
        given = kernels.normed if is_normed else kernels.output
        values = linear.inputs * linear.uses / (kernels.input_ranks if is_normed else kernels.tensor_ranks)
        if kernels.keeps_inputs and source != "o":
            shared[source, linear.copies] = values * given
        if not kernels.trains_base and linear not in kernels.adapted:
            continue
        if not kernels.trains_base and kernels.adapter_copies:
            own += values * (read + kernels.adapter_mask)
        elif given != read and not kernels.fused:
            own += values * read
        elif source != "o" or kernels.eager:
            is_twice = layers.cross_attention and source in ("attention", "o")
            shared[source, linear.copies] = values * read * (2 if is_twice else 1)
    return own + sum(shared.values())


def _is_gated(layers: Layers) -> bool:
    return any(linear.role in ("gate", "gate_up") for linear in layers.linears)


def _activation(kernels: Kernels) -> tuple[int, int]:
    """How many tensors the activation function keeps, and the bytes of a value in all but the first."""
    tensors = _ACTIVATION_TENSORS.get(kernels.model.activation, 1)
    if kernels.fused:
        return min(tensors, 1), kernels.output
    return tensors, FP32 if kernels.widens and kernels.model.activation == "gelu_new" else kernels.output


def _mlp(down: Linear, layers: Layers, kernels: Kernels) -> float:
    """What the activation function and the gate keep."""
    tensors, inner = _activation(kernels)
    value = 0
    if tensors:
        first = FP32 if kernels.widens_gelu and kernels.model.activation == "gelu" else kernels.output
        value = first + inner * (tensors - 1)
    if _is_gated(layers):  # a product keeps both of its factors
        value += kernels.output * (1 if kernels.fused else 2)
    elif not tensors and (not kernels.trains_base or layers.mlp_dropout):
        value += kernels.output  # ReLU keeps its output, which a trained layer shares unless dropout comes between
    # An expert's result is kept to weight it, and the weighted one to add it back.
    routed = 2 * down.outputs * kernels.stream if down.copies > 1 and not kernels.fused else 0
    return down.uses * (down.inputs * value + routed)


def _softmax_bytes(kernels: Kernels) -> int:
    return FP32 if kernels.widens or kernels.model.fp32_softmax else kernels.product


def score_bytes(layers: Layers, kernels: Kernels) -> float:
    """Return what a pair of tokens keeps where attention is not fused."""
    softmax = kernels.product if kernels.fused and not kernels.widens else _softmax_bytes(kernels)
    size = softmax
    if layers.attention_dropout:
        size += kernels.mask + kernels.product
    elif softmax != kernels.product:
        size += kernels.product
    if kernels.model.capped_logits:
        size += kernels.product
    return layers.heads * size / kernels.tensor_ranks


def _widest(layers: Layers) -> int:
    return max((linear.inputs * linear.uses for linear in layers.linears), default=0)


def _widest_in_backward(layers: Layers, kernels: Kernels) -> float:
    """In a loop over the experts, the gradients of one are freed before those of the next are made."""
    if not kernels.loops_experts:
        return _widest(layers)
    return max((linear.inputs * linear.uses / linear.copies for linear in layers.linears), default=0)


def gradients_in_flight(layers: Layers, kernels: Kernels, keys: float) -> float:
    """Return what the backward pass adds inside a layer: gradients of the stream, and of the MLP or of the scores."""
    tensors, inner = _activation(kernels)
    # The gradient of a product and those of its two factors, less the product, which is freed by then.
    value = inner * (3 if _is_gated(layers) or tensors > 1 else 2)
    if kernels.trains_base:
        value -= kernels.output
    if kernels.adapter_input > kernels.output and any(linear.role == "down" for linear in kernels.adapted):
        value += kernels.adapter_input
    if kernels.int8:  # LLM.int8 multiplies into int32, and scales that in fp32
        value += 2 * FP32
    inside = _widest_in_backward(layers, kernels) * value
    if kernels.eager:
        softmax = _softmax_bytes(kernels)
        freed = kernels.product if softmax != kernels.product else 0
        inside = max(inside, layers.heads * keys * (2 * softmax - freed))
    return 2 * kernels.model.hidden * kernels.stream / kernels.stream_ranks + inside / kernels.tensor_ranks


def least_in_flight(layers: Layers, kernels: Kernels) -> float:
    """Return the same for kernels that work in place: one gradient of the stream, and one of the widest input."""
    inside = _widest_in_backward(layers, kernels) * kernels.product / kernels.tensor_ranks
    return inside + kernels.model.hidden * kernels.stream / kernels.tensor_ranks


def selectively_kept(layers: Layers, kernels: Kernels) -> float:
    """Return what torchtitan's policy keeps: attention's output, and that of every other matrix product."""
    values = layers.query_width + sum(linear.outputs * linear.uses for linear in layers.linears) / 2
    return values * kernels.product / kernels.tensor_ranks


def without_gradients(layers: Layers, kernels: Kernels, keys: float) -> float:
    """Return the most that a layer holds at once when nothing is kept for a backward pass."""
    inside: float = _widest(layers) * kernels.output * (3 if _is_gated(layers) else 2)
    if kernels.eager:
        inside = max(inside, layers.heads * keys * (kernels.product + 2 * _softmax_bytes(kernels)))
    return 4 * kernels.model.hidden * kernels.stream / kernels.stream_ranks + inside / kernels.tensor_ranks
