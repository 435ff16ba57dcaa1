"""The gradients of the weights, and the buffers through which ranks reduce them."""

from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.estimate.gpu.weights import gathered_weights, model_bytes
from preflight.records.estimate import Gap, Range, Term

ZERO_BUCKET = 500_000_000  # elements: DeepSpeed's default `reduce_bucket_size`, however small the model
COLLECTIVE_HIGH = 2.0  # FSDP2 scatters from a flat copy of a unit

NO_SYNC = Gap(
    "whether FSDP reduces gradients after each batch", "set train.sync_each_batch if it does", "train.sync_each_batch"
)


def gradients(plan: Plan) -> list[Term]:
    """Return all gradients, as the optimizer finds them."""
    job, is_whole = plan.job, plan.strategy in ("ddp", "zero1")
    if job.optimizer.impl == "in-backward" and job.train.grad_accum == 1:
        return []
    if job.train.offload != "none" and job.uses_cuda and not is_whole:
        return []
    each = Range.exact(model_bytes(plan))
    if sums_in_fp32(plan):
        each = Range(HALF, FP32, FP32)
    elif plan.strategy == "zero1" and job.train.precision == "bf16-mixed":  # DeepSpeed can be told to do the same
        each = Range(HALF, HALF, FP32)
    return [
        plan.term("gradients", "gradients", plan.trained, each, plan.local_share if is_whole else plan.sharded_share)
    ]


def sums_in_fp32(plan: Plan) -> bool:
    """Say whether 16-bit gradients are added to a lasting fp32 buffer, as Megatron and nanotron do in bf16."""
    return plan.is_like_megatron and plan.job.train.precision == "bf16-mixed"


def held_gradients(plan: Plan) -> list[Term]:
    """Return what the forward pass finds left over from earlier batches."""
    train = plan.job.train
    if train.grad_accum > 1 or plan.strategy == "zero3" or plan.ranks.pipeline > 1:
        return gradients(plan)
    # Before torch 2.0 `zero_grad` zeroes them and does not free them, unless it is told to.
    if plan.is_before("torch", 2) or sums_in_fp32(plan):
        return [term._replace(low=0) for term in gradients(plan)]
    return []


def layer_gradients(plan: Plan) -> list[Term]:
    """Return all but that of an untied embedding, which comes last."""
    model = plan.architecture
    if plan.has_adapters or not model or (model.tied and model.logits) or held_gradients(plan):
        return gradients(plan)
    share = 1 - model.embedding / max(plan.total, model.embedding)
    return [term.resized(term.size * Range(0, share, 1))._replace(formula="") for term in gradients(plan)]


def unsynced_gradients(plan: Plan) -> list[Term]:
    """Return what FSDP leaves whole under `no_sync`, which Trainer, Lightning and pipelines use to accumulate."""
    train = plan.job.train
    if plan.strategy != "fsdp" or train.sync_each_batch or (train.grad_accum == 1 and plan.ranks.pipeline == 1):
        return []
    # FSDP2 sums them in the type that it reduces in.
    is_second = train.fsdp_version == 2 or plan.splits_model
    each = Range(0, plan.trained_bytes if is_second else plan.compute_bytes, plan.trained_bytes)
    if train.fsdp_version == 1 or plan.trained_bytes < plan.compute_bytes:
        each = Range.around(plan.compute_bytes, low=0)
    term = plan.term(
        "unsynced gradients", "gradients", plan.trained, each * (1 - 1 / plan.ranks.shard), plan.local_share
    )
    return [term._replace(unknown=NO_SYNC)]


def buckets(plan: Plan) -> list[Term]:
    """Return where gradients are copied to be reduced."""
    if plan.strategy == "fsdp":
        return []
    if plan.is_zero and not plan.is_like_megatron:
        return [_zero_buckets(plan)]
    if plan.ranks.data * plan.ranks.context == 1:
        return []
    # With `gradient_as_bucket_view` the gradients are the buckets, as Megatron's always are.
    each = Range.up_to(model_bytes(plan)) if plan.is_megatron else Range.around(model_bytes(plan), low=0)
    return [plan.term("DDP buckets", "gradients", plan.trained, each, plan.local_share)]


def _zero_buckets(plan: Plan) -> Term:
    """Trainer's `auto`, which ZeRO-3 configs use, makes a bucket one matrix. `overlap_comm` keeps two."""
    usual = min(plan.largest_matrix, ZERO_BUCKET) if plan.strategy == "zero3" else ZERO_BUCKET
    return Term.of("ZeRO buckets", "gradients", Range(0, usual, 2 * ZERO_BUCKET) * plan.base_bytes)


def first_gradients(plan: Plan) -> list[Term]:
    """Return the head's and the last layer's, which arrive while nearly all activations are still held."""
    if plan.has_adapters:
        return []
    head = plan.embedding / plan.ranks.tensor if plan.architecture and plan.architecture.logits else 0
    count = min(head + plan.largest_layer, plan.trained)
    return [plan.term("first gradients", "gradients", count, Range.around(plan.base_bytes, low=0))]


def largest_trained(plan: Plan) -> float:
    """Return the parameters that a rank has of the largest trained tensor."""
    if plan.has_adapters:
        return 0
    return min(plan.trained, max(plan.embedding / plan.ranks.tensor, plan.largest_matrix))


def gradient_temporaries(plan: Plan) -> list[Term]:
    """Return what the end of the backward pass adds, when the embedding's gradient arrives."""
    if plan.has_adapters:
        return []
    is_tied = plan.architecture and plan.architecture.tied and plan.architecture.logits
    if gathered_weights(plan):  # whole, until they are reduced and scattered
        ends = 2 * plan.embedding if is_tied else plan.outside_layers
        count = min(ends / plan.ranks.tensor + plan.largest_layer, 2 * plan.trained)
        each = Range.around(plan.base_bytes, low=0, high=COLLECTIVE_HIGH)
        return [plan.term("unsharded gradients", "gradients", count, each)]
    # A gradient is computed whole before it is added to an earlier one: the tied head's, or the last batch's.
    copies = 2 if is_tied else 0
    if plan.job.train.grad_accum > 1 or not gradients(plan):
        copies += 1
    each = Range.around(copies * model_bytes(plan), low=0)
    return [plan.term("gradient temporaries", "gradients", largest_trained(plan), each)]
