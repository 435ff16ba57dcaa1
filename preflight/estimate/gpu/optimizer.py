"""The optimizer's state, and what its step adds."""

from preflight.estimate.gpu.gradients import largest_trained, sums_in_fp32
from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.records.estimate import Gap, Range, Term

EIGHT_BIT_MOMENT_BYTES = 1 + 4 / 256  # and one fp32 scale per block of 256
FACTORED_STATE_SHARE = 0.002  # Adafactor's rows and columns, for matrices 1,000 wide
LOOP_TEMPORARIES = Range(0, 2, 4)  # sqrt(v) and the denominator, for one tensor at a time
SVD_COPIES = Range(0, 3, 5)  # GaLore's fp32 copy of a gradient, its factors, and cuSOLVER's workspace
ZERO3_SUB_GROUP = 1_000_000_000  # elements: DeepSpeed's `sub_group_size`, which it steps at a time

PAGED_STATE = "paged optimizer state"

IMPLEMENTATION = Gap("the optimizer's implementation", "set optimizer.impl to fused or foreach", "optimizer.impl")
DEEPSPEED_MASTER = Gap("whether DeepSpeed keeps fp32 weights", "set train.precision to bf16-mixed if it does")


def state_bytes(plan: Plan) -> float:
    """Return the state of one trained parameter. torch's optimizers keep it in the parameter's own type."""
    return _full_rank_bytes(plan) * _low_rank_share(plan)


def _full_rank_bytes(plan: Plan) -> float:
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
    if optimizer.name == "sgd" and not optimizer.momentum:
        return 0
    return each


def _low_rank_share(plan: Plan) -> float:
    """GaLore keeps both moments along a matrix's longer side, and a projection along its shorter one."""
    rank = plan.job.optimizer.low_rank
    if not rank or plan.has_adapters:
        return 1
    if not plan.architecture:
        return plan.outside_layers / plan.total
    saved = 0.0
    for stack in plan.architecture.stacks:
        for linear in stack.linears:
            shorter, longer = sorted((linear.inputs, linear.outputs))
            kept = min(rank * (longer + shorter / 2), shorter * longer)
            saved += stack.repeats * (linear.weights - linear.copies * kept)
    return max(0, 1 - saved / plan.total)


def has_master_weights(plan: Plan) -> bool:
    """Say whether the optimizer keeps fp32 copies of 16-bit weights."""
    return plan.has_own_master and plan.trained_bytes > plan.base_bytes


def _is_offloaded(plan: Plan) -> bool:
    return plan.job.train.offload != "none" and plan.job.uses_cuda


def optimizer_state(plan: Plan) -> list[Term]:
    """Return what the optimizer holds between steps."""
    if _is_offloaded(plan):
        return []
    name, each, share = "optimizer state", Range.exact(state_bytes(plan)), plan.sharded_share
    if plan.job.optimizer.name.startswith("paged"):  # the driver moves it to the host when the GPU is full
        name, each = PAGED_STATE, each.uncertain()
    terms = [plan.term(name, "optimizer", plan.trained, each, share)]
    if has_master_weights(plan):
        terms.append(plan.term("fp32 master weights", "optimizer", plan.trained, FP32, share))
    elif plan.is_zero and plan.base_bytes == HALF:  # DeepSpeed keeps fp32 copies unless it is told not to
        master = plan.term("fp32 master weights", "optimizer", plan.trained, Range.up_to(FP32 + each.high), share)
        terms.append(master._replace(unknown=DEEPSPEED_MASTER))
    return terms


def step_temporaries(plan: Plan) -> list[Term]:
    """Return what the optimizer holds only while it steps."""
    if _is_offloaded(plan):
        return []
    stepped: float = plan.trained
    if plan.strategy == "zero3":
        stepped = min(stepped, ZERO3_SUB_GROUP / plan.sharded_share.expected)
    terms = _update_temporaries(plan, stepped)
    if has_master_weights(plan) and not sums_in_fp32(plan):
        terms.append(plan.term("fp32 gradients", "gradients", stepped, Range.around(FP32, low=0.5), plan.sharded_share))
    return terms


def _update_temporaries(plan: Plan, stepped: float) -> list[Term]:
    optimizer, name, each = plan.job.optimizer, "step temporaries", plan.trained_bytes
    if optimizer.low_rank:
        return [plan.term(name, "optimizer", plan.largest_matrix, SVD_COPIES * FP32)]
    if optimizer.impl == "fused" or optimizer.name.startswith("paged") or optimizer.name.endswith("_8bit"):
        return []
    is_stated = plan.job.origin("optimizer.impl") != "default"
    is_foreach = optimizer.impl == "foreach" and (is_stated or not plan.is_before("torch", 2))
    if optimizer.name == "sgd":  # `foreach` copies the gradients only to add weight decay, which no key tells
        return [plan.term(name, "optimizer", stepped, Range.up_to(each), plan.sharded_share)] if is_foreach else []
    if not (is_foreach and optimizer.name in ("adam", "adamw", "adafactor")):
        tensor = largest_trained(plan) / (1 if plan.strategy == "ddp" else plan.ranks.shard)
        return [plan.term(name, "optimizer", tensor, LOOP_TEMPORARIES * each)]
    if is_stated and not plan.has_own_master:
        return [plan.term(name, "optimizer", stepped, each, plan.sharded_share)]
    # Trainers swap in a fused kernel unasked.
    term = plan.term(name, "optimizer", stepped, Range.around(each, low=0), plan.sharded_share)
    return [term._replace(unknown=term.unknown or IMPLEMENTATION)]
