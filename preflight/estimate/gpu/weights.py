"""The weights, and the copies of them that a step works with."""

from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.records.estimate import Gap, Range, Term
from preflight.records.units import DTYPE_BYTES

# bitsandbytes keeps one fp32 scale per 64 four-bit weights; double quantization stores it in one byte.
QUANT_SCALE_BYTES = 4 / 64
DOUBLE_QUANT_SCALE_BYTES = 1 / 64 + 4 / (64 * 256)
QUANT_HIGH = 1.1  # other quantizers keep zero points too, or leave a few layers whole
BUFFERS_HIGH = 1.01  # rotary tables, step counters, and each tensor's rounding to 512 bytes
ASSUMED_EMBEDDINGS = Range(0.25, 1, 8)  # without dimensions they are anything from 1% to 30% of a model
ZERO3_LIVE = 1_000_000_000  # elements: DeepSpeed's `stage3_max_live_parameters`, which it keeps gathered for reuse

FROZEN_TYPE = Gap("the type of the frozen weights", "set model.dtype", "model.dtype")
STAYS_PACKED = Gap("whether the weights stay in fp8 or fp4")
FUSED_EXPERTS = Gap("whether the experts are quantized")


def weights(plan: Plan) -> list[Term]:
    """Return what a rank holds of the model between uses."""
    job = plan.job
    if job.train.offload == "all" and plan.shards_weights and job.uses_cuda:
        return []
    name = "adapters" if plan.has_adapters else "weights"
    each = Range.around(model_bytes(plan), high=BUFFERS_HIGH)
    trained = plan.term(name, "weights", plan.trained, each, plan.weight_share)
    return [*(_quantized(plan) if plan.quant_bits else _frozen(plan)), trained]


def model_bytes(plan: Plan) -> float:
    """Return the bytes of a trained weight in the model, without a master copy."""
    return plan.base_bytes if plan.has_own_master else plan.trained_bytes


def quantized_bytes(plan: Plan) -> float:
    """Return the bytes of a quantized weight, with its share of the scales."""
    bits = plan.quant_bits or 0
    if bits >= 8:
        return bits / 8
    return bits / 8 + (DOUBLE_QUANT_SCALE_BYTES if plan.job.model.double_quant else QUANT_SCALE_BYTES)


def _frozen(plan: Plan) -> list[Term]:
    if not plan.frozen:
        return []
    if plan.packed_bytes:
        each = Range(plan.packed_bytes, plan.base_bytes, plan.base_bytes)
        term = plan.term("frozen weights", "weights", plan.frozen, each, plan.weight_share)
        return [term._replace(unknown=term.unknown or STAYS_PACKED)]
    if not (plan.is_mixed and plan.strategy == "ddp") or plan.job.model.dtype:
        return [plan.term("frozen weights", "weights", plan.frozen, plan.base_bytes, plan.weight_share)]
    # Under mixed precision only the trained weights must be fp32; a script may load the rest in either type.
    each = Range(HALF, plan.base_bytes, FP32)
    term = plan.term("frozen weights", "weights", plan.frozen, each, plan.weight_share)
    return [term._replace(unknown=term.unknown or FROZEN_TYPE)]


def _quantized(plan: Plan) -> list[Term]:
    network, share = plan.model and plan.model.network, plan.weight_share
    plain, plain_bytes = plan.outside_layers, Range.exact(plan.stream_bytes)
    if network and network.linear_weights:
        plain = max(plan.total - network.linear_weights, 0)
    elif not plan.architecture or (plan.model and plan.model.approximate):
        plain_bytes *= ASSUMED_EMBEDDINGS
    each = quantized_bytes(plan)
    terms = [
        plan.term("quantized weights", "weights", plan.total - plain, Range.around(each, high=QUANT_HIGH), share),
        plan.term("embeddings", "weights", plain, plain_bytes, share),
    ]
    if plan.model and plan.model.parts:
        count = plan.total - plan.model.part_parameters("language")
        terms.append(
            plan.term("towers left in 16 bits", "weights", count, Range.up_to(plan.stream_bytes - each), share)
        )
    if plan.experts and plan.model and not plan.model.quant_bits and not plan.is_before("transformers", 5):
        # Under transformers 5 a layer's experts are one tensor, which bitsandbytes leaves as it is.
        name = "experts that transformers 5 keeps in 16 bits"
        more = Range(0, 1, 1) if plan.is_at_least("transformers", 5) else Range.up_to(1)
        experts = plan.term(name, "weights", plan.experts, more * (HALF - each), share)
        terms.append(experts._replace(unknown=FUSED_EXPERTS))
    return terms


def whole_model(plan: Plan) -> list[Term]:
    """Return the model that a rank moves to its GPU in one piece, to shard it there."""
    job = plan.job
    is_built_in_parts = plan.strategy == "zero3" and job.model.load == "direct"
    if not job.model.whole_on_gpu or not plan.shards_weights or is_built_in_parts:
        return []
    if plan.quant_bits:
        each = Range.around(quantized_bytes(plan), high=QUANT_HIGH)
    elif job.model.dtype:
        each = Range.exact(DTYPE_BYTES[job.model.dtype])
    else:  # DeepSpeed casts it first; FSDP takes it as it was loaded
        usual = plan.base_bytes if plan.is_zero or plan.has_adapters else plan.trained_bytes
        each = Range(plan.packed_bytes or HALF, usual, FP32)
    return [plan.term("weights before sharding", "weights", plan.total, each, plan.local_share)]


def average(plan: Plan) -> list[Term]:
    """Return the moving average of the trained weights, which a script may keep in RAM instead."""
    if not plan.job.train.ema:
        return []
    each = Range(0, plan.trained_bytes, FP32)
    return [plan.term("EMA weights", "weights", plan.trained, each, plan.weight_share)]


def stays_gathered(plan: Plan) -> bool:
    """Say whether FSDP leaves weights whole through a step. A pipeline does, or each micro-batch would gather them."""
    return plan.strategy == "fsdp" and (not plan.job.train.reshard or plan.ranks.pipeline > 1)


def gathered_weights(plan: Plan, is_forward_done: bool = True) -> list[Term]:
    """Return the whole weights that a sharded model runs with: its ends, one layer, and the next on its way."""
    if not plan.shards_weights or (plan.job.world_size == 1 and plan.job.train.offload != "all"):
        return []
    layer_bytes = quantized_bytes(plan) if plan.quant_bits else plan.base_bytes
    if stays_gathered(plan) and (is_forward_done or plan.ranks.pipeline > 1):
        least = 0 if plan.job.train.reshard else layer_bytes
        each = Range(least, layer_bytes, layer_bytes * QUANT_HIGH)
        return [plan.term("gathered weights", "weights", plan.total, each, plan.local_share)]
    ends = (plan.outside_layers if plan.strategy == "fsdp" else plan.embedding) / plan.ranks.tensor
    count = ends + 2 * plan.largest_layer
    size = ends * plan.base_bytes + 2 * plan.largest_layer * layer_bytes
    # FSDP2 gathers into a flat copy of a unit first.
    most = size + max(ends * plan.base_bytes, plan.largest_layer * layer_bytes)
    if plan.strategy == "zero3":
        most = max(most, min(plan.total, ZERO3_LIVE) * plan.base_bytes)
    return [plan.term("gathered weights", "weights", count, Range(size / 4, size, most) / max(count, 1))]


def autocast_copies(plan: Plan) -> list[Term]:
    """Return the 16-bit copy that autocast makes of each fp32 matrix, and keeps for the backward pass."""
    if not plan.job.train.autocast:
        return []
    count = plan.trained if plan.has_adapters and model_bytes(plan) > HALF else 0
    if plan.stream_bytes == FP32:
        if plan.architecture is None or plan.architecture.logits:
            count += plan.embedding
        if not plan.quant_bits:
            count += plan.total - plan.outside_layers
    is_certain = plan.architecture and not (plan.frozen or plan.job.train.activation_checkpointing)
    each = Range.around(HALF, low=0.9 if is_certain and not plan.job.train.compile else 0)
    return [plan.term("autocast copies", "weights", count, each, plan.local_share)]


def dequantized_weights(plan: Plan) -> list[Term]:
    """Return the matrix that bitsandbytes widens for a product."""
    if not plan.quant_bits:
        return []
    count = plan.largest_matrix
    if plan.experts and plan.architecture:  # one expert's at a time
        linears = [linear for stack in plan.architecture.stacks for linear in stack.linears]
        count = min(count, max(linear.inputs * linear.outputs for linear in linears))
    return [plan.term("dequantized matrix", "weights", count, Range.around(plan.stream_bytes, low=0))]
