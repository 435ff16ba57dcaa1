"""Adding launches up into a `Work`, which stays small however many there are."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Collection

from .....records.observations import Collectives, Kernels, Work
from .kernels import Launch, elements

INTENSITY_STEP = 4  # kernels are added up while their operations per byte are within this factor
LEAST_CPU_BYTES = 2**20  # a smaller operator on the CPU takes no longer than its call


class Tally:
    """The sums of each group of kernels and of collectives. They have no phase until they are merged into one."""

    def __init__(self) -> None:
        self._kernels: defaultdict[tuple[Any, ...], list[float]] = defaultdict(lambda: [0, 0, 0, 0])
        self._collectives: defaultdict[tuple[Any, ...], list[float]] = defaultdict(lambda: [0, 0])

    @property
    def size(self) -> float:
        """A figure that grows with the batch: all its traffic."""
        return sum(traffic for _, _, traffic, _ in self._kernels.values())

    def add_call(self) -> None:
        """Count one call from Python or autograd, whether or not it launches a kernel."""
        self._kernels["", "call", "", "", 0][0] += 1

    def add(self, launch: Launch, weight_shapes: Collection[Any]) -> None:
        """Count a kernel. A tensor that is flat, or shaped like a weight, is taken not to follow the batch."""
        traffic, fixed = 0, [0]
        for tensor in launch.tensors:
            size = elements(tensor) * tensor.element_size()
            traffic += size
            if size and (tensor.dim() == 1 or tensor.shape in weight_shapes):
                fixed.append(size)
        if launch.tensors and launch.kind != "transfer" and not any(tensor.is_cuda for tensor in launch.tensors):
            if traffic < LEAST_CPU_BYTES:
                return
            launch = Launch("cpu", launch.tensors)
        intensity = 0
        if launch.arithmetic:  # only one of its operands is a weight, whatever the shapes of the others
            fixed = [max(fixed)]
            intensity = round(math.log(1 + launch.operations / max(traffic, 1), INTENSITY_STEP))
        key = ("", launch.kind, launch.arithmetic, launch.name, intensity)
        _add(self._kernels[key], (1, launch.operations, traffic, sum(fixed)))

    def add_collective(self, kind: str, ranks: int, size: int) -> None:
        """Count a collective over this many bytes."""
        _add(self._collectives["", kind, ranks], (1, size))

    def merge(self, other: Tally, phase: str = "", has_calls: bool = True) -> None:
        """Add another's sums, and move them to `phase` if there is one."""
        for mine, theirs in ((self._kernels, other._kernels), (self._collectives, other._collectives)):
            for (own_phase, kind, *rest), sums in theirs.items():
                if has_calls or kind != "call":
                    _add(mine[(phase or own_phase, kind, *rest)], sums)

    def work(self, steps: int = 1) -> Work:
        """Return the mean over this many steps."""
        kernels = []
        for (phase, kind, arithmetic, name, _), sums in sorted(self._kernels.items()):
            count, operations, traffic, fixed = (math.ceil(total / steps) for total in sums)
            kernels.append(Kernels(phase, kind, arithmetic, count, operations, traffic, fixed, name))
        collectives = []
        for (phase, kind, ranks), sums in sorted(self._collectives.items()):
            count, size = (math.ceil(total / steps) for total in sums)
            collectives.append(Collectives(phase, kind, ranks, count, size))
        return Work(tuple(kernels), tuple(collectives))


def _add(sums: list[float], more: Collection[float]) -> None:
    for at, amount in enumerate(more):
        sums[at] += amount
