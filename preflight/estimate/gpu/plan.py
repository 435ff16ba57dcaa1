"""What a job's settings mean for its tensors: how many there are, in which type, and on which rank."""

from typing import NamedTuple

from preflight.estimate.parameters import parameters, trainable_parameters
from preflight.records.estimate import Gap, Kind, Range, Term
from preflight.records.job import Job
from preflight.records.model import Architecture
from preflight.records.sizes import Sizes
from preflight.records.units import DTYPE_BYTES, count_text

FP32 = 4
HALF = 2

# Without dimensions, the embedding and one layer are these shares of the model, as in Llama-2-7B.
ASSUMED_EMBEDDING_SHARE = 0.02
ASSUMED_LAYER_SHARE = 0.03

GUESS_RANGE = (0.0, 1.3)  # a guess proves nothing, and a size in a name is rounded: gemma-7b has 8.5B
FILE_RANGE = (0.9, 1.05)  # weights files also hold buffers, and may hold a tied head twice

UNSIZED_MODEL = Gap("the model", "set model.params, or point model.path at its folder")


class Plan(NamedTuple):
    job: Job
    architecture: Architecture | None
    total: int  # parameters of the base model
    trained: int
    quant_bits: int | None  # of the frozen linear layers
    doubt: tuple[float, float]  # factors that bound `total`

    @classmethod
    def of(cls, job: Job, sizes: Sizes) -> "Plan | None":
        total, trained, model = parameters(job, sizes), trainable_parameters(job, sizes), sizes.model
        if not total:
            return None
        doubt = (1.0, 1.0)
        if total != job.model.params and not (sizes.trace and total == sizes.trace.parameters):
            if model and model.guessed and total == model.parameters:
                doubt = GUESS_RANGE
            elif not model or model.guessed or (model.weights and not model.architecture):
                doubt = FILE_RANGE
        bits = model.quant_bits if model and job.model.method != "full" else None
        bits = bits or (job.model.quant_bits if job.model.method == "qlora" else None)
        return cls(job, model.architecture if model else None, total, trained or 0, bits, doubt)

    @property
    def has_adapters(self) -> bool:
        return self.job.model.method != "full"

    @property
    def is_guessed(self) -> bool:
        return self.doubt == GUESS_RANGE

    @property
    def frozen(self) -> int:
        return self.total if self.has_adapters else self.total - self.trained

    @property
    def is_mixed(self) -> bool:
        return self.job.train.precision.endswith("-mixed")

    @property
    def strategy(self) -> str:
        """On one rank FSDP shards nothing; DeepSpeed still keeps its own copies."""
        strategy, offload = self.job.train.strategy, self.job.train.offload
        return "ddp" if strategy == "fsdp" and self.job.world_size == 1 and offload == "none" else strategy

    @property
    def is_zero(self) -> bool:
        return self.strategy.startswith("zero")

    @property
    def shards_weights(self) -> bool:
        return self.strategy in ("fsdp", "zero3")

    @property
    def compute_bytes(self) -> int:
        """Of what a matrix product reads and writes."""
        return FP32 if self.job.train.precision == "fp32" and not self.job.train.autocast else HALF

    @property
    def base_bytes(self) -> int:
        """Of a base weight as the forward pass finds it. FSDP and DeepSpeed cast; autocast leaves fp32 in place."""
        if self.job.train.precision == "fp32":
            return FP32
        return FP32 if self.is_mixed and self.strategy == "ddp" and not self.has_adapters else HALF

    @property
    def is_upcast(self) -> bool:
        """PEFT raises all that is not quantized to fp32. Sharding needs one type, so trainers skip it there."""
        return self.job.model.method == "qlora" and self.job.model.kbit_upcast and not self.shards_weights

    @property
    def stream_bytes(self) -> int:
        """Of the residual stream, which has the embedding's type."""
        return FP32 if self.is_upcast else self.base_bytes

    @property
    def trained_bytes(self) -> int:
        """Of a trained weight as the optimizer finds it, and so of its state."""
        if self.has_adapters:
            return DTYPE_BYTES[self.job.model.lora_dtype or "float32"]
        return HALF if self.job.train.precision.endswith("-true") else FP32

    @property
    def embedding(self) -> int:
        return self.architecture.embedding if self.architecture else round(self.total * ASSUMED_EMBEDDING_SHARE)

    @property
    def largest_layer(self) -> int:
        if self.architecture:
            return max(stack.parameters for stack in self.architecture.stacks)
        return round(self.total * ASSUMED_LAYER_SHARE)

    @property
    def outside_layers(self) -> int:
        """Embeddings and the head, which are neither quantized nor gathered layer by layer."""
        tied = self.architecture and (self.architecture.tied or not self.architecture.logits)
        return min(self.total, self.embedding * (1 if tied else 2))

    def term(self, name: str, count: int, each: float, ranks: int = 1, low: float = 1.0, high: float = 1.0) -> Term:
        """`count` numbers of `each` bytes, shared among `ranks`."""
        formula = f"{count_text(count)} × {each:.3g} B" + (f" / {ranks} ranks" if ranks > 1 else "")
        kind: Kind = "gradients" if "gradient" in name else "optimizer" if "state" in name else "weights"
        size = Range.around(count * each / ranks, low * self.doubt[0], high * self.doubt[1])
        return Term.of(name, kind, size, formula)


def names_a_model(job: Job) -> bool:
    return bool(job.model.path or job.model.checkpoint or job.model.factory or job.model.trainable_params)
