"""What a job's settings mean for its tensors: how many there are, in which type, and on which rank."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from math import ceil
from typing import Literal

from preflight.estimate import parameters as counts
from preflight.records.estimate import Gap, Kind, Range, Term
from preflight.records.job import Job, Parallelism
from preflight.records.machine import Machine
from preflight.records.model import Architecture, ModelSize
from preflight.records.record import record
from preflight.records.sizes import Sizes
from preflight.records.units import DTYPE_BYTES, count_text
from preflight.records.versions import release

FP32 = 4
HALF = 2

# Without dimensions, the embedding and one layer are these shares of the model, as in Llama-2-7B.
ASSUMED_EMBEDDING_SHARE = 0.02
ASSUMED_LAYER_SHARE = 0.03

EXACT = Range.exact(1)
GUESSED = Range(0, 1, 1.3)  # a guess proves nothing, and a size in a name is rounded: gemma-7b has 8.5B
FROM_FILES = Range(0.9, 1, 1.05)  # weights files also hold buffers, and may hold a tied head twice

UNSIZED_MODEL = Gap("the model", "set model.params, or point model.path at its folder", "model.params")
GUESSED_MODEL = Gap("the model's size", "point model.path at its folder", "model.path")


@record
class Plan:
    """One model as one rank holds it."""

    job: Job
    model: ModelSize | None
    total: int  # parameters of the base model
    trained: int
    quant_bits: int | None  # of the frozen linear layers
    doubt: Range  # factors that bound `total`
    machine: Machine | None = None  # for the versions of its libraries
    stage: Literal["only", "first", "last"] = "only"  # of a pipeline

    @classmethod
    def of(cls, job: Job, sizes: Sizes, machine: Machine | None = None) -> Plan | None:
        """Return the plan of the trained model, or None where its size is unknown."""
        total, model = counts.parameters(job, sizes), sizes.model
        if not total:
            return None
        bits = model.quant_bits if model and job.model.method != "full" else None
        if job.model.method == "qlora":
            bits = bits or job.model.quant_bits
        trained = counts.trainable_parameters(job, sizes) or 0
        return cls(job, model, total, trained, bits, _doubt(job, sizes, total), machine)

    def stages(self) -> list[Plan]:
        """Return the ranks whose peak can be the largest: a pipeline's ends, or else any rank."""
        if self.ranks.pipeline == 1:
            return [self]
        return [replace(self, stage="first"), replace(self, stage="last")]

    def is_before(self, package: str, *version: int) -> bool:
        """Say whether a package is known to be older than this release."""
        return () < self._release(package) < version

    def is_at_least(self, package: str, *version: int) -> bool:
        """Say whether a package is known to be of this release or a later one."""
        return self._release(package) >= version

    def _release(self, package: str) -> tuple[int, ...]:
        return release(self.machine.package_version(package)) if self.machine else ()

    # How many parameters there are

    @property
    def architecture(self) -> Architecture | None:
        """The transformer's dimensions, where they are known or assumed."""
        return self.model.architecture if self.model else None

    @property
    def has_adapters(self) -> bool:
        """Whether it trains LoRA adapters instead of its own weights."""
        return self.job.model.method != "full"

    @property
    def frozen(self) -> int:
        """The parameters that do not train."""
        return self.total if self.has_adapters else self.total - self.trained

    @property
    def embedding(self) -> int:
        """The parameters of the token embedding."""
        return self.architecture.embedding if self.architecture else round(self.total * ASSUMED_EMBEDDING_SHARE)

    @property
    def outside_layers(self) -> int:
        """The parameters of the embedding and the head."""
        return min(self.total, counts.outside_layers(self.architecture) if self.architecture else 2 * self.embedding)

    @cached_property
    def experts(self) -> int:
        """The parameters of all experts."""
        stacks = self.architecture.stacks if self.architecture else ()
        return sum(stack.repeats * stack.expert_parameters for stack in stacks)

    @cached_property
    def largest_layer(self) -> float:
        """The parameters that this rank has of the largest layer, when that is gathered."""
        if not self.architecture:
            return self.total * ASSUMED_LAYER_SHARE / self.ranks.tensor
        return max(
            (stack.parameters - stack.expert_parameters) / self.ranks.tensor
            + stack.expert_parameters / self._expert_ranks
            for stack in self.architecture.stacks
        )

    @cached_property
    def largest_matrix(self) -> float:
        """The parameters that this rank has of the largest linear layer."""
        if not self.architecture:
            return self.largest_layer
        weights = (linear.weights for stack in self.architecture.stacks for linear in stack.linears)
        return min(max(weights, default=0) / self.ranks.tensor, self.largest_layer)

    # Which rank holds them

    @cached_property
    def ranks(self) -> Parallelism:
        """How the ranks divide the work."""
        return self.job.parallelism

    @cached_property
    def strategy(self) -> str:
        """How the state is sharded. With one rank to a copy FSDP does nothing; DeepSpeed still keeps its own copies."""
        train = self.job.train
        if train.strategy == "fsdp" and self.job.world_size == 1 and train.offload == "none":
            return "ddp"
        return train.strategy

    @property
    def is_zero(self) -> bool:
        """Whether it is a stage of ZeRO, which Megatron calls the distributed optimizer."""
        return self.strategy.startswith("zero")

    @property
    def shards_weights(self) -> bool:
        """Whether a rank keeps only a part of each weight between uses."""
        return self.strategy in ("fsdp", "zero3")

    @property
    def splits_model(self) -> bool:
        """Whether ranks compute with different parts of the model."""
        return self.ranks.tensor * self.ranks.pipeline * self.ranks.expert > 1

    @property
    def _expert_ranks(self) -> int:
        """How many ranks split a layer's experts. Tensor parallelism joins in where there are ranks enough."""
        ranks = self.ranks
        return max(ranks.tensor, ranks.expert, min(ranks.tensor * ranks.expert, self.job.world_size // ranks.pipeline))

    @cached_property
    def local_share(self) -> Range:
        """The share of the parameters that this rank computes with."""
        if not self.splits_model:
            return EXACT
        ranks, layers = self.ranks, self.total - self.outside_layers
        dense = max(layers - self.experts, 0) / ranks.tensor
        usual = (dense + self.experts / self._expert_ranks) / ranks.pipeline
        # Experts may be left whole by tensor parallelism, and layers may not divide evenly among the stages.
        most = dense + self.experts / (ranks.expert if ranks.expert > 1 else ranks.tensor)
        count = counts.layer_count(self.architecture) if self.architecture else ranks.pipeline
        most *= ceil(count / ranks.pipeline) / count
        ends = (self.outside_layers if self.stage == "only" else self.embedding) / ranks.tensor
        even = self.outside_layers / ranks.tensor / ranks.pipeline
        return Range(usual + min(even, ends), usual + ends, max(usual, most) + ends) / self.total

    @cached_property
    def sharded_share(self) -> Range:
        """The share that this rank holds of what the strategy shards."""
        ranks = self.ranks
        if self.strategy == "ddp":
            return self.local_share
        if ranks.expert == 1:
            return self.local_share / ranks.shard
        # The ranks that split the experts are taken from those that would shard them.
        share = 1 / max(ranks.tensor * ranks.shard, 1) / ranks.pipeline
        return Range.exact(min(share, self.local_share.low))

    @property
    def weight_share(self) -> Range:
        """The share of the weights that this rank holds between uses."""
        return self.sharded_share if self.shards_weights else self.local_share

    # Their types, in bytes

    @property
    def is_mixed(self) -> bool:
        """Whether it computes in 16 bits and steps fp32 weights."""
        return self.job.train.precision.endswith("-mixed")

    @property
    def has_own_master(self) -> bool:
        """Whether the optimizer keeps the fp32 weights apart from the model's, as DeepSpeed and Megatron do."""
        return self.is_zero or self.is_like_megatron

    @property
    def is_like_megatron(self) -> bool:
        """Whether each rank keeps its part of the weights and gradients whole, as Megatron and nanotron do."""
        return self.strategy in ("ddp", "zero1") and (self.splits_model or self.is_megatron)

    @property
    def is_megatron(self) -> bool:
        """Whether Megatron itself runs it, with Transformer Engine's layers."""
        return "megatron" in (self.job.train.framework or "")

    @property
    def is_unsloth(self) -> bool:
        """Whether Unsloth replaces the layers with its own fused ones."""
        return "unsloth" in self.job.packages

    @cached_property
    def compute_bytes(self) -> int:
        """Of what a matrix product reads and writes."""
        return FP32 if self.job.train.precision == "fp32" and not self.job.train.autocast else HALF

    @cached_property
    def base_bytes(self) -> int:
        """Of a base weight as the forward pass finds it. FSDP and DeepSpeed cast; autocast leaves fp32 in place."""
        if self.job.train.precision == "fp32":
            return FP32
        if not self.is_mixed or self.strategy != "ddp" or self.is_like_megatron:
            return HALF
        return HALF if self.has_adapters and self.job.model.dtype != "float32" else FP32

    @property
    def packed_bytes(self) -> float | None:
        """Of a frozen weight, if it stays in the fp8 or fp4 that it is stored in."""
        return self.model.packed_bits / 8 if self.model and self.model.packed_bits else None

    @property
    def stream_bytes(self) -> int:
        """Of the residual stream. PEFT raises all that is not quantized to fp32, unless sharding needs one type."""
        model = self.job.model
        return FP32 if model.method == "qlora" and model.kbit_upcast and not self.shards_weights else self.base_bytes

    @cached_property
    def adapter_bytes(self) -> int:
        """Of an adapter's weight."""
        if self.job.model.lora_dtype:
            return DTYPE_BYTES[self.job.model.lora_dtype]
        return HALF if self.job.train.precision.endswith("-true") and not self.job.train.autocast else FP32

    @cached_property
    def trained_bytes(self) -> float:
        """Of a trained weight as the optimizer finds it, and so of its state."""
        if not self.has_adapters:
            return HALF if self.job.train.precision.endswith("-true") else FP32
        # Saved modules are copies, which keep the base model's type.
        saved = min(1, counts.saved_parameters(self.job, self.model) / max(self.trained, 1))
        return saved * self.stream_bytes + (1 - saved) * self.adapter_bytes

    def term(self, name: str, kind: Kind, count: float, each: float | Range, share: Range = EXACT) -> Term:
        """Make the term for `share` of `count` numbers that take `each` bytes."""
        size = self.doubt * share * each * count
        formula = f"{count_text(count)} × {each.expected if isinstance(each, Range) else each:.3g} B"
        if share.expected < 1:
            formula += f" / {1 / share.expected:.4g} ranks"
        unknown = GUESSED_MODEL if self.doubt is GUESSED else None
        return Term.of(name, kind, size, formula if size.expected else "", unknown)


def names_a_model(job: Job) -> bool:
    """Say whether the job describes a model, sized or not."""
    return bool(job.model.path or job.model.checkpoint or job.model.factory or job.model.trainable_params)


def _doubt(job: Job, sizes: Sizes, total: int) -> Range:
    model = sizes.model
    if total == job.model.params or (sizes.trace and total == sizes.trace.parameters):
        return EXACT
    if model and model.guessed and total == model.parameters:
        return GUESSED
    if not model or model.guessed or model.approximate or (model.weights and not model.architecture):
        return FROM_FILES
    return EXACT
