"""What the loss over a vocabulary holds."""

from preflight.estimate.gpu.batch import ASSUMED_DIMENSIONS
from preflight.estimate.gpu.plan import FP32, HALF, Plan
from preflight.records.estimate import Range, Term
from preflight.records.model import Architecture

CHUNKS = 8  # torchtune's default
CHUNK_TOKENS = 1024  # enough for TRL's chunked log-probabilities on the virtual GPU
LARGEST_VOCABULARY = 262_144  # Gemma 3's

# Copies of both models' logits that a divergence keeps: 16 in TRL's generalized Jensen-Shannon loss, fewer in plain KL.
DISTILLATION_COPIES = Range(0, 16, 18)
# The share of a sample's logits that these trainers hold at once. TRL has lately computed them a chunk at a time.
_HELD_SHARE = dict.fromkeys(("dpo", "orpo", "kto"), Range(0, 1, 1))
_HELD_SHARE |= dict.fromkeys(("grpo", "ppo"), Range(0, 0.5, 1))  # only the completion's


def loss_bytes(plan: Plan, model: Architecture) -> Range:
    """Return the most that the loss holds for one token, on one rank."""
    train = plan.job.train
    if not model.logits or train.objective == "reward" or plan.stage == "first":
        return Range()
    if train.loss == "fused":
        # Liger takes as many tokens at a time as make a chunk of logits the size of the hidden states.
        return Range(0, 2, 4) * model.hidden * plan.compute_bytes
    size = _per_logit(plan, model) * _vocabulary(plan, model)
    if model.masked or model.stacks[-1].cross_attention:
        # An encoder's head is usually replaced to fine-tune it, and a translation may be far shorter than its source.
        size = size.uncertain()
    split = size / plan.ranks.tensor
    if train.sequence_parallel is not False:
        return split
    # transformers and DeepSpeed, which leave the stream whole on every rank, gather the logits too. Megatron does not.
    return Range(split.low, split.expected if plan.is_like_megatron else size.expected, size.high)


def chunk_terms(plan: Plan, model: Architecture, tokens: float) -> list[Term]:
    """Return what a fused loss holds if it takes a fixed number of the batch's `tokens` at a time."""
    if plan.job.train.loss != "fused" or plan.stage == "first":
        return []
    size = min(tokens, CHUNK_TOKENS) * model.logits * 3 * FP32 / plan.ranks.tensor
    return [Term.of("a chunk of logits", "logits", Range.up_to(size))]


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


def _vocabulary(plan: Plan, model: Architecture) -> Range:
    """Dimensions that are only typical of a size say little about it."""
    if plan.model and plan.model.approximate and plan.model.guessed:
        return Range(0, model.logits, max(model.logits, LARGEST_VOCABULARY / ASSUMED_DIMENSIONS.high))
    return Range.exact(model.logits)


def _per_logit(plan: Plan, model: Architecture) -> Range:
    train, each = plan.job.train, plan.compute_bytes
    capped = Range.around(each if model.capped_logits else 0, low=0)  # tanh keeps its output
    if train.loss == "chunked" and train.objective not in _HELD_SHARE:
        # The logits, and their gradient or log-softmax. torchtune's is fp32, and flash-attn's overwrites them.
        return Range(each, 2 * each + FP32 / CHUNKS, each + FP32 + 2 * FP32 / CHUNKS) + capped
    if train.objective == "distill":  # under autocast, accelerate returns a model's outputs in fp32
        return DISTILLATION_COPIES * (FP32 if train.autocast else each) + capped
    # The log-softmax, and a gradient on each side of it. A script may hold on to the logits besides.
    usual = 3 * FP32
    most = usual + (FP32 if train.autocast else each)
    if train.objective in _HELD_SHARE:  # they take log-probabilities, without the model's own loss
        return _HELD_SHARE[train.objective] * (Range(0, usual if train.autocast else 4 * each, most) + capped)
    if not model.fp32_loss and each < FP32:
        usual = _unraised_bytes(plan, model)
    if not train.compile:
        return Range(3 * each, usual, most) + capped
    # FSDP's layers are compiled one by one, without the loss. Otherwise it is compiled in some scripts.
    return Range(each, usual if plan.shards_weights else min(usual, each + 1.5 * FP32), most) + capped


def _unraised_bytes(plan: Plan, model: Architecture) -> int:
    """Where the log-softmax stays in 16 bits, autocast raises only its result. A causal loss copies the logits too."""
    is_causal = not (model.masked or model.stacks[-1].cross_attention)
    if is_causal and plan.is_at_least("transformers", 5):  # which gave them all one loss
        return 3 * FP32
    return (3 * FP32 if plan.job.train.autocast else 3 * HALF) + (HALF if is_causal else 0)
