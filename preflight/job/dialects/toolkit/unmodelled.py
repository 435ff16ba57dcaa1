"""Parts of a job that the formulas leave out. The factors are bounds by reasoning; none was measured."""

from preflight.job.dialects.toolkit.draft import Draft
from preflight.records.spec import Unmodelled

# Twice the rows at most doubles a peak, and a frozen copy adds at most a quarter of a trained model's bytes.
PREFERENCE_PAIRS = Unmodelled("preference training: two rows a sample, and maybe a reference model", 1.0, 2.25)
GENERATION = Unmodelled("reinforcement learning: generation, and reference or reward models", 0.5, None)
TEACHER = Unmodelled("distillation: the teacher model", 1.0, None)
VISION = Unmodelled("the vision or audio tower and its tokens", 0.5, None)
# A classifier's head has no logits over the vocabulary, which can be most of a small model's peak.
REWARD_MODEL = Unmodelled("a reward model: two rows a sample, and no vocabulary head", 0.3, 2.0)
# A frozen 16-bit weight takes 2 bytes where a trained one takes up to 16.
PARTLY_FROZEN = Unmodelled("frozen layers, which are counted as trained", 0.125, 1.0)
LOW_RANK_OPTIMIZER = Unmodelled("a low-rank or layer-wise optimizer, which is counted as AdamW", 0.125, 1.0)
EIGHT_BIT_BASE = Unmodelled("an 8-bit base model, which is counted at its full width", 0.25, 1.0)
PACKED_BASE = Unmodelled("a base model of 2 to 4 bits, which is counted at its full width", 0.125, 1.0)
ACTIVATION_OFFLOAD = Unmodelled("activations that are offloaded or computed in tiles", 0.25, 1.0)
EXPERTS_ELSEWHERE = Unmodelled("experts that are quantized or kept on the CPU", 0.02, 1.0)
NVME_OFFLOAD = Unmodelled("offload to NVMe, which is counted as offload to RAM", 0.05, 1.0)
FAKE_QUANTIZATION = Unmodelled("quantization-aware training", 1.0, 2.0)
FP8 = Unmodelled("fp8 matrix products, which are counted as 16-bit", 0.7, 1.3)
FP64 = Unmodelled("64-bit weights, which are counted as 32-bit", 1.0, 2.0)
# Gradients and optimizer state are split as in FSDP, but every rank holds whole 16-bit weights during a step.
UNSHARDED_WEIGHTS = Unmodelled("FSDP that keeps whole weights between forward and backward", 1.0, 2.0)
HYBRID_SHARDING = Unmodelled("FSDP that shards within a group of ranks, and is counted over all", 1.0, None)
# A DeepSpeed config can shard everything and move it to RAM.
UNREAD_DEEPSPEED = Unmodelled("DeepSpeed, whose config was not read", 0.02, 2.0)
# Embeddings and the head are up to a third of a small model, at 16 bytes a weight instead of 2.
SAVED_MODULES = Unmodelled("whole modules that are trained beside the adapters", 1.0, 2.0)
# The cache grows by a third where a mask joins each RGB image.
MASK_CHANNEL = Unmodelled("the mask that is cached with each image", 1.0, 4 / 3)


def read_parallelism(draft: Draft, **names: str) -> int:
    """`names` gives each kind's key, as in `tensor="tp_size"`. Returns the product of the degrees."""
    product = 1
    for kind, name in names.items():
        if (degree := draft.number(name) or 1) > 1:
            draft.unmodelled.append(Unmodelled(f"{kind} parallelism over {degree} GPUs", 1 / degree, 1.0))
            product *= degree
    return product
