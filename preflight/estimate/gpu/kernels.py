"""How a job runs its layers: the usual way, and the leanest and greediest that its settings allow."""

from collections.abc import Callable
from typing import NamedTuple

from preflight.estimate.gpu.plan import FP32, Plan
from preflight.estimate.parameters import adapted
from preflight.records.estimate import Range
from preflight.records.model import Architecture, Linear

MASK_BYTES = 1  # CUDA's dropout keeps a boolean; the CPU's keeps a tensor of the input's type


class Kernels(NamedTuple):
    """One way to run a model's layers. The sizes are bytes of one value."""

    model: Architecture
    stream: int  # the residual stream
    product: int  # what a matrix product reads
    output: int  # what a linear layer returns: bitsandbytes casts back to the type that it was given
    mask: int
    widens: bool  # CUDA's autocast runs layer norm, softmax and pow in fp32
    widens_gelu: bool  # and GELU too, before torch 1.10
    eager: bool
    repeats_keys: bool  # grouped keys and values are copied for every query head
    fused_norms: bool
    fused: bool  # all pointwise operators are fused, and recomputed in the backward pass
    trains_base: bool
    keeps_inputs: bool  # frozen layers keep their input too, as those of LLM.int8 and ZeRO-3 do
    int8: bool
    loops_experts: bool  # they run one after another, each on its share of the tokens
    adapted: frozenset[Linear]
    adapter_input: int  # what an adapter's first product reads
    adapter_copies: bool  # each adapter converts its input, or drops part of it, for itself
    adapter_mask: int
    tensor_ranks: int  # that split attention and the MLP
    stream_ranks: int  # that split the stream, and what norms and dropout keep of it
    input_ranks: int  # that split the normed inputs of attention and the MLP

    @property
    def normed(self) -> int:
        """The bytes of a norm's output."""
        return FP32 if self.widens and self.model.norm == "layer" else self.stream


class Variants(NamedTuple):
    """The kernels behind each bound."""

    low: Kernels
    expected: Kernels
    high: Kernels

    @classmethod
    def of(cls, plan: Plan, model: Architecture, trains_base: bool) -> "Variants":
        """Return the ways in which this job may run a model."""
        job, usual = plan.job, _usual(plan, model, trains_base)
        # Megatron and Liger fuse their layers without torch.compile, and say so in no key.
        lean = usual._replace(fused=True, fused_norms=True, repeats_keys=False, widens_gelu=False)
        lean = lean._replace(input_ranks=usual.stream_ranks, keeps_inputs=False)
        greedy = usual._replace(
            loops_experts=False, fused=False, fused_norms=False, repeats_keys=job.train.attention != "flash"
        )
        if plan.is_unsloth:
            greedy = greedy._replace(fused_norms=True)
        if plan.quant_bits and not plan.is_at_least("bitsandbytes", 0, 44):  # 0.42 kept every layer's input
            greedy = greedy._replace(keeps_inputs=True)
        if not job.train.sequence_parallel:
            greedy = greedy._replace(stream_ranks=1)
        if plan.has_adapters and not job.model.lora_dtype and not job.train.autocast:  # PEFT makes them fp32
            greedy = greedy._replace(adapter_input=FP32, adapter_copies=usual.adapter_copies or usual.stream != FP32)
        return cls(lean, usual, greedy)

    def range(self, size: Callable[[Kernels], float]) -> Range:
        """Work out a size with each of them."""
        expected = size(self.expected)
        return Range(min(size(self.low), expected), expected, max(size(self.high), expected))


def _usual(plan: Plan, model: Architecture, trains_base: bool) -> Kernels:
    job, train = plan.job, plan.job.train
    stream, product = plan.stream_bytes, plan.compute_bytes
    mask = MASK_BYTES if job.uses_cuda else product
    converts = plan.adapter_bytes != stream and not (train.autocast and plan.quant_bits)
    # Trainers that cast the weights themselves also keep their norms in 16 bits.
    widens = train.autocast and job.uses_cuda and (stream == FP32 or not plan.is_mixed or plan.has_adapters)
    if widens and plan.quant_bits and model.norm == "layer":  # bitsandbytes returns the norm's fp32 to the stream
        stream = FP32
    return Kernels(
        model=model,
        stream=stream,
        product=product,
        output=stream if plan.quant_bits else product,
        mask=mask,
        widens=widens,
        widens_gelu=widens and plan.is_before("torch", 1, 10),
        eager=_is_eager(plan, model),
        repeats_keys=False,
        # The libraries that fuse the loss also fuse the norms.
        fused_norms=train.compile or train.loss == "fused" or plan.is_megatron or plan.is_unsloth,
        fused=train.compile or plan.is_unsloth,
        trains_base=trains_base,
        keeps_inputs=plan.quant_bits == 8 or (plan.strategy == "zero3" and not plan.quant_bits and not trains_base),
        int8=plan.quant_bits == 8,
        loops_experts=plan.is_before("transformers", 5)
        or bool(plan.quant_bits and not plan.is_at_least("transformers", 5)),
        adapted=adapted(job, model),
        adapter_input=product if train.autocast else plan.adapter_bytes,
        adapter_copies=converts or job.model.lora_dropout > 0,
        adapter_mask=mask if job.model.lora_dropout else 0,
        tensor_ranks=plan.ranks.tensor,
        stream_ranks=1 if train.sequence_parallel is False else plan.ranks.tensor,
        input_ranks=1,  # DTensor and nanotron keep the gathered input; Megatron gathers it again
    )


def _is_eager(plan: Plan, model: Architecture) -> bool:
    attention = plan.job.train.attention
    if not plan.job.uses_cuda and any(stack.attention_dropout for stack in model.stacks):
        return True  # the CPU's fused kernel has no dropout
    if attention == "sdpa":
        return model.sdpa == "never" or plan.is_before("torch", 2)
    return attention == "eager"
