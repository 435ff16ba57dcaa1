"""How a model passes through RAM: as it is loaded, offloaded, and gathered to be saved."""

from preflight.estimate import names
from preflight.estimate.gpu import estimate_checkpoint
from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.estimate.gpu.state import state_bytes
from preflight.estimate.terms import times
from preflight.records.estimate import Range, Term
from preflight.records.sizes import Sizes
from preflight.records.units import DTYPE_BYTES, GiB, MiB

LOAD_HIGH = 1.1  # a tensor being converted, and buffers that the count of parameters leaves out
SHARD_BYTES = 5 * GiB  # the size at which transformers 4 splits weights
BROADCAST_BYTES = 2 * 250 * MiB  # DDP's `broadcast_bucket_size`, of which two are in flight
OFFLOAD_HIGH = 1.5  # conversion and pinned buffers: the margin of DeepSpeed's own estimator


def loading_terms(plan: Plan, sizes: Sizes) -> list[Term]:
    job = plan.job
    is_stated = job.origin("model.load") == "stated"
    # Unless told otherwise, a quantized model is converted piece by piece on the GPU.
    if job.model.load == "direct" or (plan.quant_bits and job.origin("model.load") == "default"):
        return [times(_passing_shard(plan, sizes), job.launch.nproc, "rank")]
    model, file = _model(plan, sizes), _file(plan, sizes)
    if not is_stated and _may_stay_on_disk(plan, sizes):
        model, file = model._replace(low=0), file._replace(low=0)
    if job.model.load == "rank0":
        is_pickle = sizes.checkpoint is not None and sizes.checkpoint.format == "torch"
        return [model, file._replace(low=0)] if is_pickle else [model]
    return [times(term, job.launch.nproc, "rank") for term in ([model, file] if job.model.load == "copy" else [model])]


def _stored_bytes(sizes: Sizes) -> int | None:
    source = sizes.model or sizes.checkpoint
    return DTYPE_BYTES.get(source.dtype or "") if source else None


def _built_bytes(plan: Plan) -> int:
    """Of a weight as the model is built. Mixed precision starts from fp32, even where it is cast later."""
    return plan.base_bytes if plan.has_adapters else plan.trained_bytes


def _model(plan: Plan, sizes: Sizes) -> Term:
    each = _built_bytes(plan)
    least: float = plan.base_bytes if plan.is_zero or _stored_bytes(sizes) == HALF else each
    if plan.quant_bits:
        least = plan.quant_bits / 8
    most = FP32 if plan.is_mixed else each
    return plan.term(names.MODEL_IN_RAM, plan.total, each, low=least / each, high=LOAD_HIGH * most / each)


def _file(plan: Plan, sizes: Sizes) -> Term:
    """All that `torch.load` returns. Shards may be read one at a time."""
    file = sizes.checkpoint or (sizes.model.weights if sizes.model else None)
    if file:
        return Term(names.LOADED_FILE, file.largest_shard_bytes, file.total_bytes, round(file.total_bytes * LOAD_HIGH))
    if stored := _stored_bytes(sizes):
        return plan.term(names.LOADED_FILE, plan.total, stored, high=LOAD_HIGH)
    # A named file that cannot be read yet may hold less than the model, or its optimizer's state too.
    low, high = (0, 3) if plan.job.model.checkpoint else (1, LOAD_HIGH)
    return plan.term(names.LOADED_FILE, plan.total, _built_bytes(plan), low=low, high=high)


def _may_stay_on_disk(plan: Plan, sizes: Sizes) -> bool:
    """`from_pretrained` maps weights that keep their type, and a sharded model can be built already partitioned."""
    is_pretrained = sizes.model is not None and not plan.job.model.checkpoint
    is_raw_pickle = sizes.model and not sizes.model.architecture and plan.job.model.load == "copy"
    keeps_type = _stored_bytes(sizes) in (None, plan.base_bytes)
    may_be_partitioned = plan.strategy == "zero3" or (
        plan.job.train.strategy == "fsdp" and plan.job.origin("model.load") == "default"
    )
    return may_be_partitioned or (is_pretrained and keeps_type and not is_raw_pickle)


def _passing_shard(plan: Plan, sizes: Sizes) -> Term:
    """Tensors go to the GPU one at a time, but a reader may hold a whole shard."""
    file = _file(plan, sizes)
    tensor = min(plan.embedding * _built_bytes(plan), file.expected)
    return Term(names.MODEL_IN_RAM, 0, tensor, max(tensor, min(file.expected, SHARD_BYTES)))


def broadcast_terms(plan: Plan) -> list[Term]:
    """DDP starts by sending out rank 0's weights through buffers beside them, which on a CPU are RAM."""
    job = plan.job
    if job.uses_cuda or job.world_size == 1 or plan.strategy != "ddp":
        return []
    model = plan.term(names.MODEL_IN_RAM, plan.total, plan.base_bytes, low=0, high=LOAD_HIGH)
    buffers = Term.of(names.BROADCAST, "weights", Range.around(min(model.expected, BROADCAST_BYTES), 0, LOAD_HIGH))
    return [times(term, job.launch.nproc, "rank") for term in (model, buffers)]


def offload_terms(plan: Plan) -> list[Term]:
    """Each node holds the shards of its ranks; without sharding each rank holds all."""
    job = plan.job
    if job.train.offload == "none" or not job.uses_cuda:
        return []
    # DeepSpeed steps fp32 weights with fp32 gradients and state, whatever the precision.
    each = FP32 if plan.is_zero else plan.trained_bytes
    state = state_bytes(plan) * each / plan.trained_bytes
    size, least = plan.trained * (2 * each + state), plan.trained * (each + state)
    if plan.is_zero:
        least = size
    elif job.train.offload == "optimizer":  # the weights may stay on the GPU, with only their state moved
        least = plan.trained * state
    if job.train.offload == "all":
        frozen = plan.frozen * (plan.quant_bits / 8 if plan.quant_bits else plan.base_bytes)
        working = plan.trained * plan.base_bytes if plan.is_zero and plan.base_bytes < FP32 else 0
        size, least = size + frozen + working, least + frozen
    if not size:
        return []
    nodes = 1 if plan.strategy == "ddp" else job.launch.nnodes
    whole = plan.term(names.OFFLOAD, plan.total, size / plan.total, low=least / size, high=OFFLOAD_HIGH)
    if plan.strategy == "ddp":
        return [times(whole, job.launch.nproc, "rank")]
    formula = whole.formula + (f" / {nodes} nodes" if nodes > 1 else "")
    return [Term(whole.name, whole.low // nodes, whole.expected // nodes, whole.high // nodes, formula)]


def gathering_terms(plan: Plan, sizes: Sizes) -> list[Term]:
    """Rank 0 collects a sharded model in RAM to write one file. A script that saves shards needs none of it."""
    job = plan.job
    if not (plan.shards_weights and job.uses_cuda):
        return []
    count = plan.trained if plan.has_adapters else plan.total
    each = plan.base_bytes if plan.is_zero else plan.trained_bytes
    model = plan.term(names.GATHERED, count, each, low=0, high=LOAD_HIGH)
    # FSDP's full checkpoints gather the optimizer's state too. DeepSpeed writes it in shards.
    whole = estimate_checkpoint(job, sizes) if job.train.output_dir and not plan.is_zero else None
    return [model._replace(high=max(model.high, whole.sized_high)) if whole else model]
