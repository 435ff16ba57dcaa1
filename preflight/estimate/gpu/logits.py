"""What the loss over a vocabulary holds."""

from preflight.estimate.gpu.plan import FP32, Plan
from preflight.records.estimate import Range
from preflight.records.model import Architecture

CHUNKS = 8  # torchtune's default

# Copies of the logits in their own type, where a trainer takes log-probabilities instead of the model's loss.
_COPIES = {
    "dpo": Range(2, 4, 8),
    "orpo": Range(2, 6, 9),
    "kto": Range(2, 4, 8),
    "grpo": Range(0, 3, 8),  # only the completion's
    "ppo": Range(0, 3, 8),
    "distill": Range(3, 10, 16),  # both models' logits and log-softmax, and the divergence between them
}


def loss_bytes(plan: Plan, model: Architecture) -> Range:
    """Return the most that the loss holds for one token, on one rank."""
    train = plan.job.train
    if not model.logits or train.objective == "reward" or plan.stage == "first":
        return Range()
    if train.loss == "fused":
        # Liger takes as many tokens at a time as make a chunk of logits the size of the hidden states.
        return Range(0, 2 * model.hidden, max(4 * model.hidden, model.logits / CHUNKS)) * plan.compute_bytes
    size = _per_logit(plan, model) * model.logits
    if model.masked or model.stacks[-1].cross_attention:
        # An encoder's head is usually replaced to fine-tune it, and a translation may be far shorter than its source.
        size = size.uncertain()
    split = size / plan.ranks.tensor
    # Trainers that leave the stream whole on every rank may gather the logits too.
    return Range(split.low, split.expected, size.high) if train.sequence_parallel is False else split


def evaluation_bytes(plan: Plan, model: Architecture) -> Range:
    """Return the most that the loss holds for one token without a backward pass: the logits, in fp32, and softened."""
    each = plan.compute_bytes
    if plan.job.train.objective == "reward" or plan.stage == "first":
        return Range()
    if plan.job.train.loss != "plain":  # Liger computes all logits once the model is not training
        return Range(0, each, each + 2 * FP32) * model.logits / plan.ranks.tensor
    least = 0 if model.masked or model.stacks[-1].cross_attention else each
    usual = each + 2 * FP32 if each < FP32 else 2 * FP32
    return Range(least, usual, usual + FP32) * model.logits / plan.ranks.tensor


def _per_logit(plan: Plan, model: Architecture) -> Range:
    train, each = plan.job.train, plan.compute_bytes
    capped = Range.around(each if model.capped_logits else 0, low=0)  # tanh keeps its output
    if train.loss == "chunked":
        # The logits, and their gradient or log-softmax; torchtune's is fp32. Some never hold all chunks.
        return Range(0, 2 * each + FP32 / CHUNKS, each + FP32 + 2 * FP32 / CHUNKS) + capped
    if train.objective in _COPIES:
        return _COPIES[train.objective] * each + capped
    # The log-softmax, and a gradient on each side of it. A script may hold on to the logits besides.
    usual = 3 * FP32 if model.fp32_loss or train.autocast else 4 * each
    most = usual + (FP32 if train.autocast else each)
    if not train.compile:
        return Range(3 * each, usual, most) + capped
    # FSDP's layers are compiled one by one, without the loss. Otherwise it is compiled in some scripts.
    return Range(each, usual if plan.shards_weights else min(usual, each + 1.5 * FP32), most) + capped
