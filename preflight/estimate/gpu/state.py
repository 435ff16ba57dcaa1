"""Memory that follows the parameter count: weights, gradients, optimizer state and their working copies."""

from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.records.estimate import Range, Term

# bitsandbytes keeps one fp32 scale per 64 four-bit weights; double quantization stores it in one byte.
QUANT_SCALE_BYTES = 4 / 64
DOUBLE_QUANT_SCALE_BYTES = 1 / 64 + 4 / (64 * 256)
QUANT_HIGH = 1.25  # all five published QLoRA runs of litgpt hold more than we can explain
EIGHT_BIT_MOMENT_BYTES = 1 + 4 / 256  # and one fp32 scale per block of 256
FACTORED_STATE_SHARE = 0.002  # Adafactor's rows and columns, for matrices 1,000 wide
LOOP_TEMPORARIES = 2  # sqrt(v) and the denominator, for one tensor at a time
ZERO_BUCKET = 500_000_000  # elements: DeepSpeed's default `reduce_bucket_size`
ZERO3_SUB_GROUP = 1_000_000_000  # elements: its `sub_group_size`, which it steps at a time
ZERO3_LIVE = 1_000_000_000  # elements: its `stage3_max_live_parameters`, which it keeps gathered for reuse
COLLECTIVE_HIGH = 2.0  # FSDP2 gathers into, and scatters from, a flat copy of a unit
BUFFERS_HIGH = 1.02  # of the weights: rotary tables, step counters, and each tensor's rounding to 512 bytes

PAGED_STATE = "paged optimizer state"


def weights(plan: Plan) -> list[Term]:
    job, ranks = plan.job, plan.job.world_size if plan.shards_weights else 1
    if job.train.offload == "all" and plan.shards_weights and job.uses_cuda:
        return []
    terms = []
    if plan.quant_bits:
        plain = min(plan.outside_layers, plan.frozen)
        # Without dimensions the embeddings are anything from 1% to 30% of a model.
        spread = (1.0, 1.0) if plan.architecture else (0.25, 8.0)
        terms.append(plan.term("quantized weights", plan.frozen - plain, quantized_bytes(plan), ranks, high=QUANT_HIGH))
        terms.append(plan.term("embeddings", plain, plan.stream_bytes, ranks, *spread))
    elif plan.frozen:
        # Under mixed precision only the trained weights must be fp32; a script may load the rest in either type.
        each = plan.base_bytes
        low, high = (HALF / each, FP32 / each if plan.strategy == "ddp" else 1) if plan.is_mixed else (1, 1)
        terms.append(plan.term("frozen weights", plan.frozen, each, ranks, low, high))
    name = "adapters" if plan.has_adapters else "weights"
    return [*terms, plan.term(name, plan.trained, _model_bytes(plan), ranks, high=BUFFERS_HIGH)]


def quantized_bytes(plan: Plan) -> float:
    bits = plan.quant_bits or 0
    scale = DOUBLE_QUANT_SCALE_BYTES if plan.job.model.double_quant else QUANT_SCALE_BYTES
    return bits / 8 + (scale if bits < 8 else 0)


def _model_bytes(plan: Plan) -> int:
    """Of a trained weight in the model, and of its gradient. DeepSpeed's fp32 copy belongs to its optimizer."""
    return plan.base_bytes if plan.is_zero else plan.trained_bytes


def _is_offloaded(plan: Plan) -> bool:
    return plan.job.train.offload != "none" and plan.job.uses_cuda


def _state_ranks(plan: Plan) -> int:
    return 1 if plan.strategy == "ddp" else plan.job.world_size


def gradients(plan: Plan) -> list[Term]:
    job = plan.job
    if job.optimizer.impl == "in-backward" and job.train.grad_accum == 1:
        return []
    ranks = 1 if plan.strategy in ("ddp", "zero1") else job.world_size
    if _is_offloaded(plan) and plan.strategy not in ("ddp", "zero1"):
        return []
    return [plan.term("gradients", plan.trained, _model_bytes(plan), ranks)]


def layer_gradients(plan: Plan) -> list[Term]:
    """All but that of an untied embedding, which comes last."""
    model = plan.architecture
    if held_gradients(plan) or plan.has_adapters or not model or (model.tied and model.logits):
        return gradients(plan)
    share = 1 - model.embedding / max(plan.total, model.embedding)
    return [Term.of(term.name, term.kind, Range(0, term.expected * share, term.expected)) for term in gradients(plan)]


def held_gradients(plan: Plan) -> list[Term]:
    """What the forward pass finds left over from earlier batches."""
    return gradients(plan) if plan.job.train.grad_accum > 1 or plan.strategy == "zero3" else []


def unsynced_gradients(plan: Plan) -> list[Term]:
    """Under `no_sync`, which Trainer and Lightning use to accumulate, FSDP leaves gradients whole."""
    train = plan.job.train
    if plan.strategy != "fsdp" or train.grad_accum == 1 or train.sync_each_batch:
        return []
    each = plan.compute_bytes * (1 - 1 / plan.job.world_size)
    return [plan.term("unsynced gradients", plan.trained, each, low=0)]


def state_bytes(plan: Plan) -> float:
    """Per trained parameter. torch's optimizers keep their state in the parameter's own type."""
    optimizer, each = plan.job.optimizer, plan.trained_bytes
    if optimizer.name.endswith("_8bit"):
        return 2 * EIGHT_BIT_MOMENT_BYTES
    if optimizer.name == "paged_adamw":
        return 2 * FP32
    if optimizer.name in ("adam", "adamw"):
        return each * (3 if optimizer.amsgrad else 2)
    if optimizer.name == "adafactor":
        return each * FACTORED_STATE_SHARE
    if optimizer.name == "muon" and not plan.has_adapters:  # embeddings and the head are left to AdamW
        return each * (1 + plan.outside_layers / plan.total)
    return 0 if optimizer.name == "sgd" and not optimizer.momentum else each


def has_master_weights(plan: Plan) -> bool:
    return plan.is_zero and plan.trained_bytes > plan.base_bytes


def optimizer_state(plan: Plan) -> list[Term]:
    if _is_offloaded(plan):
        return []
    ranks = _state_ranks(plan)
    # Paged state is unified memory: the driver moves it to the host when the GPU is full.
    name, low = (PAGED_STATE, 0) if plan.job.optimizer.name.startswith("paged") else ("optimizer state", 1)
    terms = [plan.term(name, plan.trained, state_bytes(plan), ranks, low)]
    if has_master_weights(plan):
        terms.append(plan.term("fp32 master weights", plan.trained, FP32, ranks))
    elif plan.is_zero and plan.base_bytes == HALF:  # DeepSpeed keeps fp32 copies unless it is told not to
        extra = plan.term("fp32 master weights", plan.trained, FP32 + state_bytes(plan), ranks)
        terms.append(extra._replace(low=0, expected=0, formula=""))
    return terms


def step_temporaries(plan: Plan) -> list[Term]:
    optimizer, ranks = plan.job.optimizer, _state_ranks(plan)
    if _is_offloaded(plan):
        return []
    stepped = min(plan.trained, ZERO3_SUB_GROUP * ranks) if plan.strategy == "zero3" else plan.trained
    terms = [plan.term("fp32 gradients", stepped, FP32, ranks, low=0.5)] if has_master_weights(plan) else []
    name, each = "step temporaries", plan.trained_bytes
    if optimizer.impl == "fused" or "paged" in optimizer.name or optimizer.name.endswith("_8bit"):
        return terms
    if optimizer.impl == "foreach" and optimizer.name in ("adam", "adamw", "adafactor"):
        # Trainers swap in a fused kernel unasked, so only a stated `foreach` is certain.
        is_stated = plan.job.origin("optimizer.impl") != "default" and not plan.is_zero
        return [*terms, plan.term(name, stepped, each, ranks, low=1 if is_stated else 0)]
    if optimizer.name == "sgd":  # `foreach` copies the gradients only to add weight decay, which no key tells
        copy = plan.term(name, stepped, each if optimizer.impl == "foreach" else 0, ranks)
        return [*terms, copy._replace(low=0, expected=0, formula="")]
    return [*terms, plan.term(name, _largest_trained(plan), LOOP_TEMPORARIES * each, ranks, low=0, high=2)]


def _largest_trained(plan: Plan) -> int:
    return 0 if plan.has_adapters else min(plan.trained, max(plan.embedding, _largest_matrix(plan)))


def _largest_matrix(plan: Plan) -> int:
    stacks = plan.architecture.stacks if plan.architecture else ()
    return max((linear.weights for stack in stacks for linear in stack.linears), default=plan.largest_layer)


def buckets(plan: Plan) -> list[Term]:
    """Where gradients are copied to be reduced."""
    if plan.is_zero:  # Trainer's `auto` makes it far smaller; `overlap_comm` doubles it
        return [plan.term("ZeRO buckets", min(plan.trained, ZERO_BUCKET), plan.base_bytes, low=0, high=2)]
    if plan.strategy != "ddp" or plan.job.world_size == 1:
        return []
    # With `gradient_as_bucket_view` the gradients are the buckets.
    return [plan.term("DDP buckets", plan.trained, plan.trained_bytes, low=0)]


def gathered_weights(plan: Plan) -> list[Term]:
    """The root unit stays whole through the step; one layer runs while the next is fetched."""
    if not plan.shards_weights or (plan.job.world_size == 1 and plan.job.train.offload != "all"):
        return []
    root = plan.outside_layers if plan.strategy == "fsdp" else plan.embedding
    layer_bytes = quantized_bytes(plan) if plan.quant_bits else plan.base_bytes
    count = root + 2 * plan.largest_layer
    size = root * plan.base_bytes + 2 * plan.largest_layer * layer_bytes
    most = max(count * COLLECTIVE_HIGH, min(plan.total, ZERO3_LIVE) * (plan.strategy == "zero3"))
    return [plan.term("gathered weights", count, size / max(count, 1), low=0.25, high=most / max(count, 1))]


def autocast_copies(plan: Plan) -> list[Term]:
    """Autocast converts each fp32 matrix once, and keeps the copy for the backward pass."""
    if not plan.job.train.autocast:
        return []
    count = plan.trained if plan.has_adapters and _model_bytes(plan) == FP32 else 0
    head = plan.embedding if plan.architecture is None or plan.architecture.logits else 0
    if plan.stream_bytes == FP32:
        count += head + (0 if plan.quant_bits else plan.total - plan.outside_layers)
    is_certain = plan.architecture and not plan.frozen and not plan.job.train.activation_checkpointing
    return [plan.term("autocast copies", count, HALF, low=0.5 if is_certain else 0)]


def dequantized_weights(plan: Plan) -> list[Term]:
    """bitsandbytes widens a whole matrix for each product."""
    return [plan.term("dequantized matrix", _largest_matrix(plan), plan.stream_bytes, low=0)] if plan.quant_bits else []


def first_gradients(plan: Plan) -> list[Term]:
    """The head's and the last layer's, which arrive while nearly all activations are still held."""
    if plan.has_adapters:
        return []
    head = plan.embedding if plan.architecture and plan.architecture.logits else 0
    return [plan.term("first gradients", min(head + plan.largest_layer, plan.trained), plan.base_bytes, low=0)]


def gradient_temporaries(plan: Plan) -> list[Term]:
    """The end of the backward pass, when the embedding's gradient arrives."""
    if plan.has_adapters:
        return []
    if gathered_weights(plan):  # whole, until they are reduced and scattered
        count = min(plan.outside_layers + plan.largest_layer, plan.trained)
        return [plan.term("unsharded gradients", count, plan.base_bytes, low=0, high=COLLECTIVE_HIGH)]
    # A gradient is computed whole before it is added to an earlier one: the tied head's, or the last batch's.
    tied = bool(plan.architecture and plan.architecture.tied and plan.architecture.logits)
    copies = 2 * tied + (plan.job.train.grad_accum > 1 or not gradients(plan))
    return [plan.term("gradient temporaries", _largest_trained(plan), copies * _model_bytes(plan), low=0)]
