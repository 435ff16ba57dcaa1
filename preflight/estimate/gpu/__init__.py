"""The peak memory of one training step."""

from preflight.estimate.gpu.checkpoint import estimate_checkpoint
from preflight.estimate.gpu.device import estimate_gpu
from preflight.estimate.gpu.step import estimate_step

__all__ = ["estimate_checkpoint", "estimate_gpu", "estimate_step"]
