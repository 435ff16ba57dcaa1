"""Parts of a job that the formulas leave out. The factors are bounds by reasoning; none was measured."""

from preflight.records.settings import Unmodelled

# A frozen weight has neither a gradient nor optimizer state, and may be held in 16 bits.
PARTLY_FROZEN = Unmodelled("frozen layers, which are counted as trained", 0.125, 1.0, is_of_loading=False)
LEAN_OPTIMIZER = Unmodelled("an optimizer with less state, counted as AdamW", 0.0, 1.0, ("optimizer",))
PACKED_BASE = Unmodelled("a base model of 2 to 4 bits, which is counted at its full width", 0.125, 1.0, ("weights",))
TILED_MLP = Unmodelled("MLPs that are computed in tiles", 0.25, 1.0, ("activations",))
EXPERTS_ELSEWHERE = Unmodelled("experts that are quantized or kept on the CPU", 0.02, 1.0, ("weights",))
NVME_OFFLOAD = Unmodelled("offload to NVMe, which is counted as offload to RAM", 0.05, 1.0)
FAKE_QUANTIZATION = Unmodelled("quantization-aware training", 1.0, 2.0, ("weights", "activations"))
FP8 = Unmodelled(
    "fp8 matrix products, which are counted as 16-bit", 0.7, 1.3, ("weights", "activations"), is_of_loading=False
)
FP64 = Unmodelled("64-bit weights, which are counted as 32-bit", 1.0, 2.0)
NO_VOCABULARY_HEAD = Unmodelled("a classifier or embedder, which has no logits over the vocabulary", 0, 1, ("logits",))
# CLIP's largest tower is 2% of the 13B model that LLaVA joins it to, and a fifth of a 1.5B one.
SEPARATE_TOWER = Unmodelled("a vision tower that the model's own files do not hold", 1.0, 1.2)
TRAINED_TEXT_ENCODER = Unmodelled("a text encoder that is trained too", 1.0, 2.0)
# ControlNet trains a copy of half the denoiser, which itself is frozen.
SIDE_NETWORK = Unmodelled("a side network that is trained in place of the denoiser", 0.125, 1.25, is_of_loading=False)
AROUND_BACKBONE = Unmodelled(
    "the rest of the model, of which only the backbone is counted", 0.125, None, is_of_loading=False
)
OTHER_ADAPTER = Unmodelled("adapters of another kind, which are counted as LoRA", 0.5, 1.5, is_of_loading=False)
STATE_PARKED = Unmodelled("optimizer state that waits in host RAM between updates", 0.0, 1.0, ("optimizer",))
# A DeepSpeed config can shard everything and move it to RAM.
UNREAD_DEEPSPEED = Unmodelled("DeepSpeed, whose config was not read", 0.02, 2.0)
# The cache grows by a third where a mask joins each RGB image.
MASK_CHANNEL = Unmodelled("the mask that is cached with each image", 1.0, 4 / 3, ("data",))
