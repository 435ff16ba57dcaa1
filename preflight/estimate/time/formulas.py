"""The work of a transformer's step, from its dimensions. The passes over memory are those of transformers' models."""

from preflight.estimate.gpu.activations import needs_seq_len, tokens_of
from preflight.estimate.gpu.batch import PAIRED_OBJECTIVES
from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.estimate.parameters import adapted, layer_count
from preflight.estimate.time.collectives import implied_collectives
from preflight.estimate.time.step import Workload, scaled
from preflight.records.estimate import Range
from preflight.records.model import Architecture, Layers, Linear
from preflight.records.observations import Collectives, Kernels, Work

SPREAD = Range(0.85, 1, 1.15)  # a trainer adds a little, or has kernels of its own
SHORTER_BATCHES = Range(0.05, 1, 1)
ASSUMED_MODEL = Range(0.5, 1, 2)
PERHAPS_TF32 = Range(0.12, 1, 1)

# The backward pass against the forward pass, apart from products
BACKWARD = 2.1
ATTENTION_BACKWARD = 2.5
FROZEN_CALLS = 1.4

# Operators in the forward pass, of which about half launch a kernel
LAYER_CALLS, RMS_CALLS, ADAPTER_CALLS, CAST_CALLS = 45, 35, 14, 5

# Over an adapter's input and its output, averaged so that `BACKWARD` holds for them too
ADAPTER_INPUT_PASSES, ADAPTER_OUTPUT_PASSES = 2, 3.6
RMS_NORM_BYTES = 36  # for each value: it is six operators, most of them in fp32
SCORE_BYTES = 24  # for each score of eager attention: scaling, masking, softmax and its casts
ROTARY_PASSES = 10
ACTIVATION_PASSES = {"gelu_new": 18, "gelu_fast": 20, "gelu_python": 11, "quick_gelu": 7}  # a built-in one takes 2
ROUTING_PASSES = 12  # a token is gathered for each of its experts, weighted, and added back
FUSED_SHARE = 0.35  # of the elementwise traffic, that torch.compile and Liger leave
OPTIMIZER_PASSES = {"fused": 10, "in-backward": 10, "foreach": 24, "loop": 24}  # Adam's, with clipping
SGD_PASSES = 8


def transformer_workload(plan: Plan) -> Workload | None:
    """Return one rank's work in a step, or None if the model or its batch is not known."""
    model, train = plan.architecture, plan.job.train
    if not model or not train.batch_size or (needs_seq_len(model) and not train.seq_len):
        return None
    samples = train.batch_size * (2 if train.objective in PAIRED_OBJECTIVES else 1)
    forward = _Forward(plan, model, samples)
    layers = [kernels for stack in model.stacks for kernels in forward.layers(stack)]
    head = forward.head()
    one_pass = [*layers, *head, *_backward(plan, layers + head), *_other_models(plan, layers + head)]
    if train.activation_checkpointing is True:
        one_pass += [kernels._replace(phase="backward") for kernels in layers]
    step = [scaled(kernels, train.grad_accum) for kernels in one_pass] + _optimizer(plan)
    return _with_doubts(plan, model, Work(tuple(step), _collectives(plan, model, forward.tokens(model.stacks[-1]))))


class _Forward:
    """The kernels of one forward pass."""

    def __init__(self, plan: Plan, model: Architecture, samples: int) -> None:
        self._plan, self._model, self._samples = plan, model, samples
        self._train, self._bytes = plan.job.train, plan.compute_bytes
        self._adapted = adapted(plan.job, model) if plan.has_adapters else frozenset()
        self._arithmetic = "16-bit"
        if self._bytes == FP32:
            self._arithmetic = "tf32" if self._train.tf32 else "fp32"

    def tokens(self, layers: Layers) -> float:
        return self._samples * tokens_of(self._plan, self._model, layers)

    def layers(self, layers: Layers) -> list[Kernels]:
        tokens, ranks = self.tokens(layers), self._plan.ranks
        adapters = sum(linear in self._adapted for linear in layers.linears)
        casts = len(layers.linears) * (self._plan.base_bytes > self._bytes or bool(self._plan.quant_bits))
        casts += adapters * (self._plan.adapter_bytes > self._bytes)
        calls = LAYER_CALLS + ADAPTER_CALLS * adapters + CAST_CALLS * casts
        if self._model.norm != "layer":  # these norms, and the rotary embeddings that go with them, are written out
            calls += RMS_CALLS
        kernels = [Kernels("forward", "call", "", calls), Kernels("forward", "stream", "", calls // 2)]
        for linear in layers.linears:
            kernels += self._linear(linear, tokens)
        kernels += self._attention(layers, tokens)
        kernels.append(self._elementwise(tokens * self._token_bytes(layers)))
        if layers.state_width:
            size = round(tokens * layers.state_width * FP32)
            kernels.append(Kernels("forward", "unknown", traffic=size, name="its recurrent layers"))
        return [scaled(one, layers.repeats / ranks.pipeline, 1 / ranks.tensor) for one in kernels]

    def head(self) -> list[Kernels]:
        model, ranks = self._model, self._plan.ranks
        tokens = self.tokens(model.stacks[-1]) / ranks.tensor / ranks.pipeline
        loss_bytes = 2 * self._bytes if self._train.loss == "fused" else self._bytes + 3 * FP32
        return [
            self._product(tokens, model.hidden, model.logits),
            self._elementwise(tokens * model.logits * loss_bytes, can_fuse=self._train.compile),
        ]

    def _product(self, tokens: float, inputs: int, outputs: int, copies: int = 1) -> Kernels:
        traffic = (tokens * (inputs + outputs) + inputs * outputs * copies) * self._bytes
        operations = 2 * tokens * inputs * outputs
        is_unaligned = self._bytes == HALF and outputs % 8 and not self._train.compile  # as GPT-2's vocabulary is
        kind = "unaligned product" if is_unaligned else "product"
        return Kernels("forward", kind, self._arithmetic, 0, round(operations), round(traffic))

    def _elementwise(self, traffic: float, can_fuse: bool | None = None) -> Kernels:
        if can_fuse is None:
            can_fuse = self._train.compile or self._train.loss == "fused" or self._plan.is_megatron
        return Kernels("forward", "strided", traffic=round(traffic * (FUSED_SHARE if can_fuse else 1)))

    def _linear(self, linear: Linear, tokens: float) -> list[Kernels]:
        plan, size = self._plan, self._bytes
        kernels = [self._product(tokens * linear.uses, linear.inputs, linear.outputs, linear.copies)]
        traffic = 0.0
        if plan.quant_bits:
            traffic += linear.weights * (plan.quant_bits / 8 + size)
        elif plan.base_bytes > size:  # autocast
            traffic += linear.weights * (plan.base_bytes + size)
        if plan.stream_bytes > size and linear.role not in ("o", "down"):
            traffic += tokens * linear.inputs * (plan.stream_bytes + size)
        if linear in self._adapted:
            own = plan.adapter_bytes
            computed = size if self._train.autocast else own
            each_input = ADAPTER_INPUT_PASSES * computed + (own + size) * (own > size) * (1 + self._train.autocast)
            each_input += (2 * own + 1) * bool(plan.job.model.lora_dropout)
            each_output = ADAPTER_OUTPUT_PASSES * computed + size * (computed > size)
            traffic += tokens * linear.uses * (linear.inputs * each_input + linear.outputs * each_output)
        return [*kernels, self._elementwise(traffic, can_fuse=self._train.compile)]

    def _attention(self, layers: Layers, tokens: float) -> list[Kernels]:
        length = tokens / self._samples * self._plan.ranks.context
        operations = 4 * tokens * length * layers.query_width * (2 if layers.cross_attention else 1)
        traffic = 2 * tokens * (layers.query_width + layers.key_width) * self._bytes
        if self._train.attention == "eager" or self._model.sdpa == "never":
            scores = tokens * length * layers.heads
            traffic += 2 * scores * self._bytes
            products = Kernels("forward", "product", self._arithmetic, 0, round(operations), round(traffic))
            return [products, self._elementwise(scores * SCORE_BYTES, can_fuse=self._train.compile)]
        if self._model.logits and not self._model.masked:  # causal
            operations /= 2
        return [Kernels("forward", "flash attention", self._arithmetic, 0, round(operations), round(traffic))]

    def _token_bytes(self, layers: Layers) -> float:
        """What a layer's norms, activation function, dropouts and sums move for each token."""
        model, size, stream = self._model, self._bytes, self._plan.stream_bytes
        traffic = 6 * model.hidden * stream + layers.dropout_width * (2 * size + 1)
        if model.norm == "layer":
            traffic += layers.normed_width * 3 * stream
        else:
            traffic += layers.normed_width * RMS_NORM_BYTES
            traffic += (layers.query_width + layers.key_width) * ROTARY_PASSES * stream
        is_gated = any(linear.role in ("gate", "gate_up") for linear in layers.linears)
        for linear in layers.linears:
            if linear.role == "down":
                passes = ACTIVATION_PASSES.get(model.activation, 2) + 3 * is_gated
                routed = ROUTING_PASSES * linear.outputs * (linear.copies > 1)
                traffic += linear.uses * (linear.inputs * passes + routed) * size
        return traffic


def _backward(plan: Plan, forward: list[Kernels]) -> list[Kernels]:
    """A product takes one more for its input's gradient, and another if its weight trains."""
    trained_share = 0 if plan.has_adapters else plan.trained / plan.total
    factors = dict.fromkeys(("product", "unaligned product"), 1 + trained_share)
    factors["flash attention"] = ATTENTION_BACKWARD
    if plan.has_adapters:
        factors["call"] = FROZEN_CALLS
    return [scaled(one, factors.get(one.kind, BACKWARD))._replace(phase="backward") for one in forward]


def _other_models(plan: Plan, forward: list[Kernels]) -> list[Kernels]:
    """A reference model is one more forward pass. The others' work is not known."""
    job, traffic = plan.job, sum(kernels.traffic for kernels in forward)
    unknown = {
        "the teacher": traffic * (job.train.objective == "distill"),
        "its vision or audio tower": traffic // 4 * bool(plan.model and plan.model.parts),
    }
    if job.train.objective in ("grpo", "ppo"):  # each new token reads all the weights
        unknown["generation"] = plan.total * HALF * (job.train.seq_len or 1) // 2
    kernels = [Kernels("forward", "unknown", traffic=size, name=name) for name, size in unknown.items() if size]
    if job.train.objective in ("dpo", "kto") and job.models.reference != "none":
        kernels += forward
    return kernels


def _optimizer(plan: Plan) -> list[Kernels]:
    job = plan.job
    held = plan.trained * plan.sharded_share.expected
    passes = OPTIMIZER_PASSES["fused" if plan.has_own_master or "8bit" in job.optimizer.name else job.optimizer.impl]
    if job.optimizer.name == "sgd":
        passes = SGD_PASSES
    summed = Kernels("backward", "stream", traffic=round(3 * (job.train.grad_accum - 1) * held * plan.trained_bytes))
    if job.train.offload == "none":
        return [summed, Kernels("optimizer", "stream", traffic=round(passes * held * plan.trained_bytes))]
    moved = 2 * held * HALF
    if job.train.offload == "all":
        moved += 2 * job.train.grad_accum * plan.total * plan.weight_share.expected * HALF
    stepping = Kernels("optimizer", "cpu", traffic=round(OPTIMIZER_PASSES["fused"] * held * FP32))
    return [stepping, Kernels("optimizer", "transfer", traffic=round(moved))]


def _collectives(plan: Plan, model: Architecture, tokens: float) -> tuple[Collectives, ...]:
    ranks, share, train = plan.ranks, plan.local_share.expected, plan.job.train
    weight_bytes = plan.quant_bits / 8 if plan.quant_bits else plan.base_bytes
    gradient_bytes = plan.adapter_bytes if plan.has_adapters else plan.base_bytes
    of_state = implied_collectives(plan.job, plan.total * share * weight_bytes, plan.trained * share * gradient_bytes)
    # Each layer exchanges its stream twice in each direction, and the next kernel waits for it.
    calls = 4 * layer_count(model) * train.grad_accum // ranks.pipeline
    size = round(calls * tokens * model.hidden * plan.compute_bytes)
    return (
        *of_state,
        Collectives("forward", "all-reduce", ranks.tensor, calls, size),
        Collectives("forward", "all-reduce", ranks.expert, calls, size),
        Collectives("forward", "gather", ranks.context, calls, size),
    )


def _with_doubts(plan: Plan, model: Architecture, work: Work) -> Workload:
    job, train = plan.job, plan.job.train
    bubble = 1 + (plan.ranks.pipeline - 1) / (train.grad_accum if train.grad_accum > 1 else train.batch_size or 1)
    workload = Workload(work, SPREAD * Range(1, bubble, bubble))
    if train.seq_len and not (train.padded and job.is_certain("train.seq_len")):
        workload = workload.doubted(SHORTER_BATCHES, f"batches may be shorter than {train.seq_len:,} tokens")
    if plan.model and (plan.model.approximate or plan.doubt.low == 0):
        workload = workload.doubted(ASSUMED_MODEL, "the model's dimensions are assumed")
    if plan.compute_bytes == FP32 and not train.tf32:
        workload = workload.doubted(PERHAPS_TF32, "the script may turn TF32 on")
    has_decoder = any(layers.cross_attention for layers in model.stacks)
    if job.unmodelled or job.model.trained_layers is not None or job.model.frozen or has_decoder:
        workload = workload.doubted(ASSUMED_MODEL, "the formulas do not know all of its step")
    return workload
