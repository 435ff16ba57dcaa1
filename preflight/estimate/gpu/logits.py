"""What the loss over a vocabulary holds, in bytes per logit."""

from preflight.estimate.gpu.plan import FP32, Plan
from preflight.records.model import Architecture

CHUNKS = 8  # torchtune's default
# GPTBigCode under autocast, implied by four runs of fms-acceleration at two batch sizes. A trace explains 14 of them.
SHIFTED_UNDER_AUTOCAST_BYTES = 18


def logit_bytes(plan: Plan, model: Architecture) -> tuple[float, float, float]:
    """Low, expected and high."""
    train, each = plan.job.train, plan.compute_bytes
    capped = each * model.capped_logits  # tanh keeps its output
    if train.loss == "fused":  # it computes the logits of a few tokens at a time
        return 0, each / CHUNKS, 2 * each
    if train.loss == "chunked":
        # The logits, and their fp32 log-softmax; compiled, the logits and their gradient. Some never hold all chunks.
        eager = each + FP32 + 2 * FP32 / CHUNKS + capped
        return 0, 2 * each if train.compile else eager, eager + FP32
    plain = _plain(plan, model) + capped
    # A trainer that logs accuracy or entropy holds one more fp32 copy.
    return 2 * each if train.compile else 3 * each, each + FP32 if train.compile else plain, plain + FP32


def _plain(plan: Plan, model: Architecture) -> int:
    """The logits, their log-softmax, and a gradient on each side of it."""
    each = plan.compute_bytes
    if model.fp32_loss:
        return each + 3 * FP32
    if not plan.job.train.autocast:
        return 4 * each
    is_causal = not (model.masked or model.stacks[-1].cross_attention)
    return SHIFTED_UNDER_AUTOCAST_BYTES if is_causal else 3 * each + 2 * FP32
