"""One training step, as `--trace` ran it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from preflight.records.job import Job


class Trace(NamedTuple):
    """What a traced model is made of, and what its step holds."""

    parameters: int  # of the base model, without adapters
    trainable_parameters: int
    activations: int  # the most that forward and backward hold beyond weights, gradients and optimizer state
    batch_size: int
    settings: Mapping[str, Any]  # the other job values that shaped the step
    unbatched: int = 0  # the part of `activations` that does not grow with the batch: autocast's copies of weights
    gradient_share: float = 0.0  # of all gradients: how much they add to the peak of forward and backward

    def activations_for(self, job: Job) -> int | None:
        """Return the activations at the job's batch size, or None off the GPU or once a traced value differs."""
        if not job.uses_cuda or any(job.value(key) != value for key, value in self.settings.items()):
            return None
        batched = self.activations - self.unbatched
        return self.unbatched + batched * (job.train.batch_size or self.batch_size) // self.batch_size
