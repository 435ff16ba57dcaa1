"""How a model passes through RAM: as it is loaded, offloaded, and gathered to be saved."""

from preflight.estimate import names
from preflight.estimate.gpu import estimate_checkpoint
from preflight.estimate.gpu.activations import activations
from preflight.estimate.gpu.companions import companions, frozen_weights
from preflight.estimate.gpu.inference import generates
from preflight.estimate.gpu.optimizer import state_bytes
from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.estimate.gpu.weights import model_bytes
from preflight.estimate.terms import possible, times, uncertain
from preflight.records.estimate import Gap, Range, Term
from preflight.records.sizes import Sizes
from preflight.records.units import DTYPE_BYTES, GiB, MiB

LOAD_HIGH = 1.1  # a tensor being converted, and buffers that the count of parameters leaves out
SHARD_BYTES = 5 * GiB  # the size at which transformers 4 splits weights
BROADCAST_BYTES = 2 * 250 * MiB  # DDP's `broadcast_bucket_size`, of which two are in flight
OFFLOAD_HIGH = 1.5  # conversion and pinned buffers: the margin of DeepSpeed's own estimator
PINNED = Range(0, 1, 2)  # torch's pinned allocator rounds each block up to a power of two

HOW_LOADED = Gap("how the weights are loaded", "set model.load to copy, mmap, rank0 or direct", "model.load")
HOW_SAVED = Gap("whether one rank gathers the model to save it", "set train.save to gathered or sharded", "train.save")


def loading_terms(plan: Plan, sizes: Sizes) -> list[Term]:
    """Return what a node holds while its ranks load the trained model."""
    job = plan.job
    # Unless told otherwise, a quantized model is converted piece by piece on the GPU.
    if job.model.load == "direct" or (plan.quant_bits and job.origin("model.load") == "default"):
        return [times(_passing_shard(plan, sizes), job.launch.nproc, "rank")]
    model, file = _model(plan, sizes), _file(plan, sizes)
    is_known = job.origin("model.load") == "stated" or (
        job.model.load == "copy" and job.origin("model.load") == "framework"
    )
    if not is_known and _may_stay_on_disk(plan, sizes):
        model, file = (term._replace(low=0, unknown=HOW_LOADED) for term in (model, file))
    if job.model.load == "rank0":
        is_pickle = sizes.checkpoint is not None and sizes.checkpoint.format == "torch"
        return [model, uncertain(file)] if is_pickle else [model]
    terms = [model, file] if job.model.load == "copy" else [model]
    return [times(term, job.launch.nproc, "rank") for term in terms]


def further_loading_terms(plan: Plan, sizes: Sizes) -> list[Term]:
    """Return the further models, which may be loaded the same way while the trained one is still in RAM."""
    job = plan.job
    if job.model.load in ("direct", "rank0") or plan.splits_model:
        return []
    count = sum(other.plan.total for other in companions(plan, sizes)[0])
    term = plan.term(names.FURTHER_MODELS, "weights", count, _built_bytes(plan))
    return [possible(times(term, job.launch.nproc, "rank"))._replace(unknown=HOW_LOADED)]


def _stored_bytes(sizes: Sizes) -> int | None:
    source = sizes.model or sizes.checkpoint
    return DTYPE_BYTES.get(source.dtype or "") if source else None


def _built_bytes(plan: Plan) -> float:
    """Of a weight as the model is built. Mixed precision starts from fp32, even where it is cast later."""
    if plan.job.model.dtype:
        return max(HALF, DTYPE_BYTES[plan.job.model.dtype])
    return plan.base_bytes if plan.has_adapters else plan.trained_bytes


def _model(plan: Plan, sizes: Sizes) -> Term:
    each = least = most = _built_bytes(plan)
    if plan.quant_bits:
        least = plan.quant_bits / 8
    elif plan.packed_bytes:
        least = plan.packed_bytes
    elif plan.has_own_master or _stored_bytes(sizes) == HALF:
        least = min(each, plan.base_bytes)
    if plan.is_mixed and not plan.job.model.dtype:
        most = FP32
    # A rank that computes with a part of the model usually builds only that part.
    share = Range(plan.local_share.low, plan.local_share.expected, 1)
    term = plan.term(names.MODEL_IN_RAM, "weights", plan.total, Range(least, each, most * LOAD_HIGH), share)
    return term._replace(unknown=HOW_LOADED) if plan.splits_model else term


def _file(plan: Plan, sizes: Sizes) -> Term:
    """All that `torch.load` returns. Shards may be read one at a time."""
    if file := sizes.checkpoint or (sizes.model.weights if sizes.model else None):
        size = Range(file.largest_shard_bytes, file.total_bytes, file.total_bytes * LOAD_HIGH)
        return Term.of(names.LOADED_FILE, "weights", size)
    each = Range.around(_stored_bytes(sizes) or _built_bytes(plan), high=LOAD_HIGH)
    if plan.job.model.checkpoint and not _stored_bytes(sizes):
        # A named file that cannot be read yet may hold less than the model, or its optimizer's state too.
        each = Range.around(each.expected, low=0, high=3)
    return plan.term(names.LOADED_FILE, "weights", plan.total, each)


def _may_stay_on_disk(plan: Plan, sizes: Sizes) -> bool:
    """`from_pretrained` maps weights that keep their type, and a sharded model can be built already partitioned."""
    job, model = plan.job, sizes.model
    if plan.strategy == "zero3" or plan.splits_model:
        return True
    if job.train.strategy == "fsdp" and job.origin("model.load") == "default":
        return True
    if model is None or job.model.checkpoint:
        return False
    is_raw_pickle = (model.approximate or not model.architecture) and job.model.load == "copy"
    return _stored_bytes(sizes) in (None, plan.base_bytes) and not is_raw_pickle


def _passing_shard(plan: Plan, sizes: Sizes) -> Term:
    """Tensors go to the GPU one at a time, but a reader may hold a whole shard."""
    file = _file(plan, sizes)
    tensor = min(plan.embedding * _built_bytes(plan), file.expected)
    return Term.of(names.MODEL_IN_RAM, "weights", Range(0, tensor, max(tensor, min(file.expected, SHARD_BYTES))))


def broadcast_terms(plan: Plan) -> list[Term]:
    """Return the model and the buffers through which DDP first sends it out, which on a CPU are RAM."""
    job = plan.job
    if job.uses_cuda or job.world_size == 1 or plan.strategy != "ddp" or plan.splits_model:
        return []
    spread = Range(0, 1, LOAD_HIGH)
    model = plan.term(names.MODEL_IN_RAM, "weights", plan.total, spread * plan.base_bytes)
    buffers = Term.of(names.BROADCAST, "weights", spread * min(model.expected, BROADCAST_BYTES))
    return [times(term, job.launch.nproc, "rank") for term in (model, buffers)]


def offload_terms(plan: Plan, sizes: Sizes) -> list[Term]:
    """Return all that a node's ranks move from their GPUs to RAM."""
    job = plan.job
    if not job.uses_cuda:
        return []
    terms = _offloaded_state(plan) if job.train.offload != "none" else []
    if job.train.activation_offload and plan.architecture:
        moved = activations(plan, plan.architecture).offloaded
        terms += [term.resized(term.size * PINNED) for term in moved]
    if job.models.offload or (job.train.offload == "all" and plan.shards_weights):
        size = Range.total(frozen_weights(other).size for other in companions(plan, sizes)[0] if other.role != "critic")
        terms.append(Term.of(names.OFFLOADED_MODELS, "weights", size.uncertain()))
    if generates(plan) and job.generation.engine == "vllm" and job.generation.sleeps:
        terms.append(plan.term("sleeping vLLM", "weights", plan.total, Range.up_to(HALF)))
    return [times(term, job.launch.nproc, "rank") for term in terms]


def _offloaded_state(plan: Plan) -> list[Term]:
    job = plan.job
    # DeepSpeed steps fp32 weights with fp32 gradients and state, whatever the precision.
    each = FP32 if plan.is_zero else plan.trained_bytes
    state = state_bytes(plan) * each / plan.trained_bytes
    size, least = plan.trained * (2 * each + state), plan.trained * (each + state)
    if plan.is_zero and not plan.splits_model:
        least = size
    elif job.train.offload == "optimizer":  # the weights may stay on the GPU, with only their state moved
        least = plan.trained * state
    if job.train.offload == "all":
        frozen = plan.frozen * (plan.quant_bits / 8 if plan.quant_bits else plan.base_bytes)
        working = plan.trained * plan.base_bytes if plan.is_zero and plan.base_bytes < FP32 else 0
        size += frozen + working
        least += min(frozen, plan.frozen * (plan.packed_bytes or FP32))
    per_parameter = Range(least, size, size * OFFLOAD_HIGH) / plan.total
    return [plan.term(names.OFFLOAD, "optimizer", plan.total, per_parameter, plan.sharded_share)]


def gathering_terms(plan: Plan, sizes: Sizes) -> list[Term]:
    """Return the model that rank 0 collects in RAM to write one file. A framework that saves shards needs none."""
    job = plan.job
    if not (plan.shards_weights and job.uses_cuda) or job.train.save == "sharded":
        return []
    count, each = plan.trained if plan.has_adapters else plan.total, model_bytes(plan)
    model = plan.term(names.GATHERED, "weights", count, Range(min(each, HALF), each, each * LOAD_HIGH))
    if job.train.save is None:
        return [possible(model)._replace(unknown=HOW_SAVED)]
    # FSDP's full checkpoints gather the optimizer's state too. DeepSpeed writes it in shards.
    whole = estimate_checkpoint(job, sizes) if job.train.output_dir and not plan.is_zero else None
    return [model._replace(high=max(model.high, whole.sized_high)) if whole else model]
