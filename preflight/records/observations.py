"""What the agent sees inside the job, and a measurement then keeps.

The agent imports this file in the job's own interpreter, so it needs only Python 3.8. Sizes are bytes.
"""

from __future__ import annotations

from typing import NamedTuple


class GpuModel(NamedTuple):
    """One model's weights on the GPU."""

    name: str = ""  # of its class
    size: int = 0
    is_trained: bool = False


class GpuPeak(NamedTuple):
    """What torch held on one GPU at the fullest moment of one phase."""

    phase: str = ""  # `setup`, `forward`, `backward`, `optimizer` or `evaluation`
    line: str | None = None  # of the user's code: `train.py:42`
    batch_size: int | None = None  # of the run that showed it
    models: tuple[GpuModel, ...] = ()
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0  # what grows with the batch
    other: int = 0  # buckets, gathered weights, workspaces and the optimizer's temporaries

    @property
    def weights(self) -> int:
        """The weights of all its models."""
        return sum(model.size for model in self.models)

    @property
    def allocated(self) -> int:
        """All of it."""
        return self.weights + self.gradients + self.optimizer + self.activations + self.other
