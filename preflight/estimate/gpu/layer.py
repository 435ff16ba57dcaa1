"""What autograd keeps of one transformer layer, operator by operator. Sizes are bytes per token."""

from typing import NamedTuple

from preflight.estimate.gpu.plan import FP32, Plan
from preflight.estimate.parameters import adapted
from preflight.records.model import Architecture, Layers, Linear

MASK_BYTES = 1  # CUDA's dropout keeps a boolean; the CPU's keeps a tensor of the input's type

# Tensors that an activation function keeps where transformers writes it out in Python. A built-in one keeps its input.
_ACTIVATION_TENSORS = {"gelu_new": 4, "gelu_fast": 7, "gelu_python": 3, "quick_gelu": 2, "relu": 0}
_NORMED_INPUT = {"q": "attention", "k": "attention", "v": "attention", "qkv": "attention"}
_NORMED_INPUT |= {"gate": "mlp", "up": "mlp", "gate_up": "mlp"}


class Kernels(NamedTuple):
    """How a job runs its layers. The numbers are bytes of one value."""

    model: Architecture
    stream: int  # the residual stream
    product: int  # what a matrix product reads
    output: int  # what a linear layer returns: bitsandbytes casts back to the type that it was given
    mask: int
    widens: bool  # CUDA's autocast runs layer norm, softmax and pow in fp32
    eager: bool
    repeats_keys: bool  # grouped keys and values are copied for every query head
    compiled: bool  # pointwise operators are fused, and recomputed in the backward pass
    trains_base: bool
    adapted: frozenset[Linear]
    adapter_input: int  # what an adapter's first product reads
    adapter_copies: bool  # each adapter converts its input, or drops part of it, for itself
    adapter_mask: int

    @classmethod
    def of(cls, plan: Plan, model: Architecture) -> "Kernels":
        job, train = plan.job, plan.job.train
        stream, product = plan.stream_bytes, plan.compute_bytes
        mask = MASK_BYTES if job.uses_cuda else product
        converts = plan.trained_bytes != stream and not (train.autocast and plan.quant_bits)
        # The CPU's fused kernel has no dropout.
        falls_back = not job.uses_cuda and any(stack.attention_dropout for stack in model.stacks)
        return cls(
            model=model,
            stream=stream,
            product=product,
            output=stream if plan.quant_bits else product,
            mask=mask,
            widens=train.autocast and job.uses_cuda,
            eager=train.attention == "eager" or (model.sdpa == "never" and train.attention == "sdpa") or falls_back,
            repeats_keys=train.attention != "flash",
            compiled=train.compile,
            trains_base=not plan.has_adapters,
            adapted=frozenset(adapted(job, model)),
            adapter_input=product if train.autocast else plan.trained_bytes,
            adapter_copies=converts or job.model.lora_dropout > 0,
            adapter_mask=mask * (job.model.lora_dropout > 0),
        )

    @property
    def normed(self) -> int:
        return FP32 if self.widens and self.model.norm == "layer" else self.stream


def kept(layers: Layers, kernels: Kernels) -> float:
    """From the forward pass until the backward pass, without attention scores."""
    keys = layers.query_width if kernels.repeats_keys or kernels.eager else layers.key_width
    # A fused kernel also keeps its output.
    attention = (1 if kernels.eager else 2) * layers.query_width + 2 * keys
    return (
        layers.normed_width * norm_bytes(kernels)
        + attention * (1 + layers.cross_attention) * kernels.product
        + layers.dropout_width * kernels.mask
        + _linear_inputs(layers, kernels)
        + sum(_mlp(linear, layers, kernels) for linear in layers.linears if linear.role == "down")
    )


def norm_bytes(kernels: Kernels) -> int:
    """RMS norm is written out in Python: it keeps its input in fp32, and the scaled input for its weight's gradient."""
    if kernels.compiled:
        return kernels.stream
    if kernels.model.norm == "layer":
        return kernels.normed
    return FP32 + kernels.trains_base * (FP32 if kernels.model.norm == "rms32" else kernels.stream)


def _linear_inputs(layers: Layers, kernels: Kernels) -> float:
    """A weight's gradient needs the layer's input. Layers that read one tensor unconverted share it."""
    own, shared = 0.0, {}
    for linear in layers.linears:
        if not kernels.trains_base and linear not in kernels.adapted:
            continue
        source = _NORMED_INPUT.get(linear.role, linear.role)
        given = kernels.normed if linear.role in _NORMED_INPUT else kernels.output
        read = kernels.product if kernels.trains_base else kernels.adapter_input
        values = linear.inputs * linear.uses
        if not kernels.trains_base and kernels.adapter_copies:
            own += values * (read + kernels.adapter_mask)
        elif given != read and not kernels.compiled:
            own += values * read
        elif source != "o" or kernels.eager:
            shared[source, linear.copies] = (
                values * read * (2 if layers.cross_attention and source in ("attention", "o") else 1)
            )
    return own + sum(shared.values())


def _is_gated(layers: Layers) -> bool:
    return any(linear.role in ("gate", "gate_up") for linear in layers.linears)


def _activation(kernels: Kernels) -> tuple[int, int]:
    """How many tensors the activation function keeps, and the bytes of a value in all but the first."""
    tensors = _ACTIVATION_TENSORS.get(kernels.model.activation, 1)
    if kernels.compiled:
        return min(tensors, 1), kernels.output
    return tensors, FP32 if kernels.widens and kernels.model.activation == "gelu_new" else kernels.output


def _mlp(down: Linear, layers: Layers, kernels: Kernels) -> float:
    """What the activation function and the gate keep."""
    tensors, inner = _activation(kernels)
    if _is_gated(layers):  # a product keeps both of its factors
        factors = 1 if kernels.compiled else 2
    else:  # ReLU keeps its output, which a trained layer shares unless dropout comes between
        factors = not tensors and (not kernels.trains_base or layers.mlp_dropout)
    value = kernels.output * (bool(tensors) + factors) + inner * max(tensors - 1, 0)
    # An expert's result is kept to weight it, and the weighted one to add it back.
    routed = 2 * down.outputs * kernels.stream if down.copies > 1 else 0
    return down.uses * (down.inputs * value + routed)


def score_bytes(layers: Layers, kernels: Kernels) -> float:
    """Per pair of tokens, where attention is not fused."""
    softmax = FP32 if (kernels.model.fp32_softmax or kernels.widens) and not kernels.compiled else kernels.product
    dropout = kernels.mask * layers.attention_dropout
    converted = kernels.product if softmax != kernels.product or dropout else 0
    return layers.heads * (softmax + dropout + converted + kernels.product * kernels.model.capped_logits)


def gradients_in_flight(layers: Layers, kernels: Kernels, keys: int) -> float:
    """What the backward pass adds inside a layer: gradients of the stream, and of the MLP or of the scores."""
    width = max(linear.inputs * linear.uses for linear in layers.linears)
    tensors, inner = _activation(kernels)
    # The gradient of a product and those of its two factors, less the product, which is freed by then.
    has_product = _is_gated(layers) or tensors > 1
    mlp = width * (inner * (2 + has_product) - kernels.output * kernels.trains_base)
    if kernels.adapter_input > kernels.output and any(linear.role == "down" for linear in kernels.adapted):
        mlp += width * kernels.adapter_input
    softmax = FP32 if kernels.model.fp32_softmax or kernels.widens else kernels.product
    scores = kernels.eager * layers.heads * keys * (2 * softmax - kernels.product * (softmax != kernels.product))
    return 2 * kernels.model.hidden * kernels.stream + max(mlp, scores)


def selectively_kept(layers: Layers, kernels: Kernels) -> float:
    """torchtitan's policy: attention's output, and that of every other matrix product."""
    return (layers.query_width + sum(linear.outputs * linear.uses for linear in layers.linears) / 2) * kernels.product
