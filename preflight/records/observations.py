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


class Kernels(NamedTuple):
    """The sums over kernels that any card runs at about one rate."""

    phase: str = ""  # `forward`, `backward` or `optimizer`
    kind: str = "unknown"  # one of those in estimate/time/kernels.py. A `call` is the host's, and may launch nothing
    arithmetic: str = ""  # of a product: `8-bit`, `16-bit`, `tf32`, `fp32` or `fp64`
    launches: int = 0
    operations: int = 0  # floating-point ones, or for a kernel without products, the elements that it visits
    traffic: int = 0  # what they read and write
    fixed_traffic: int = 0  # the part of it that does not grow with the batch
    name: str = ""  # of an operator whose cost is unknown


class Collectives(NamedTuple):
    """The sums over collectives of one kind."""

    phase: str = ""
    kind: str = "all-reduce"  # or `gather`, which stands for a reduce-scatter and an all-to-all too, or `send`
    ranks: int = 1
    calls: int = 0
    size: int = 0  # of the whole tensors


class Work(NamedTuple):
    """What one rank does in a step, in terms that hold for every card."""

    kernels: tuple[Kernels, ...] = ()
    collectives: tuple[Collectives, ...] = ()


class Gradients(NamedTuple):
    """Whether the weights in the optimizers got gradients, over all the steps that ran. It counts tensors."""

    optimized: int = 0
    without: int = 0  # those that never got one, for this cause
    names: tuple[str, ...] = ()  # of the first few
    cause: str | None = None  # `checkpoint`, `replaced`, `detached`, `no backward` or `unused`
    line: str | None = None  # of the checkpoint
    is_wasted: bool = False  # not one got any


class BadIndex(NamedTuple):
    """A true value at which a real GPU would have stopped the job."""

    kind: str = ""  # `label`, `id`, `index` or `probability`
    value: float = 0
    size: int = 0  # of the dimension that it points into
    operator: str = ""
    line: str | None = None
    is_certain: bool = False  # no invented value can have led to it


class DataScan(NamedTuple):
    """What going through one loader's samples showed."""

    samples: int | None = None  # in the dataset, where that is known
    is_whole: bool = False  # the largest batch of an epoch was found
    scanned: int = 0
    sizes_vary: bool = False
    is_capped: bool = False  # several samples had the very largest size, so something cuts them to it
    kept_bytes: int = 0  # the RAM that reading one more sample keeps, as a cache does
    feeds_steps: bool = False  # otherwise it is evaluated on
    keepers: int = 1  # the processes of a rank that each fill such a cache; 0 if it goes with each epoch


class Growth(NamedTuple):
    """A memory that grows with each step, or with each batch of an evaluation."""

    memory: str = "gpu"  # or `host`
    phase: str = "training"  # or `evaluation`
    per_tick: int = 0  # by which its peak rises with each
    unseen: int = 0  # what those that were skipped would have added to the peak
    line: str | None = None  # that keeps what grows
    is_certain: bool = False  # the script went on keeping it after the jumps
    seen_ticks: int = 0  # as many steps or batches as would give the measured peak

    @property
    def name(self) -> str:
        """That of its term in an estimate."""
        return f"kept by {self.line}" if self.line else f"growth during {self.phase}"


class LongWait(NamedTuple):
    """One rank waited for the other for longer than their process group allows."""

    seconds: float = 0.0
    timeout: float = 0.0
    line: str | None = None
