"""Divides a peak into weights, gradients, optimizer state, activations and the rest."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .....records.observations import GpuModel, GpuPeak
from .history import Block
from .roles import Role, half_copy_sizes

LEAST_FROZEN_SHARE = 0.02


class Peak(NamedTuple):
    """The most that one phase held."""

    phase: str
    allocated: int
    line: str | None
    named: Counter[Role]  # bytes by role
    unbatched: int  # of the rest, what is known to be the same at any batch size

    @classmethod
    def of(
        cls, phase: str, allocated: int, line: str | None, named: Counter[Role], nameless: list[Block], autocast: bool
    ) -> Peak:
        """Sort out the blocks that have no role."""
        fixed = [block.is_sharding or (phase == "optimizer" and not block.is_old) for block in nameless]
        sizes = Counter(block.size for block, is_fixed in zip(nameless, fixed) if not is_fixed)
        weight_copies = sizes & Counter(half_copy_sizes() if autocast else ())
        unbatched = sum(block.size for block, is_fixed in zip(nameless, fixed) if is_fixed)
        return cls(phase, allocated, line, named, unbatched + sum(weight_copies.elements()))

    def parts(self, lasting: int) -> GpuPeak:
        """Return it as a record. `lasting` is what outlives each step, and so does not grow with the batch."""
        rest = max(self.allocated - sum(self.named.values()), 0)
        other = rest if self.phase == "setup" else min(rest, self.unbatched + lasting)
        sizes: Counter[tuple[str, bool]] = Counter()  # models of one class share a line of the report
        for role, size in _weights(self.named).most_common():
            if role.model:
                sizes[role.model[1], role.is_trainable] += size
        return GpuPeak(
            phase=self.phase,
            line=self.line,
            models=tuple(GpuModel(name, size, is_trained) for (name, is_trained), size in sizes.items()),
            gradients=self.named[Role("gradients")],
            optimizer=self.named[Role("optimizer")],
            activations=rest - other,
            other=other,
        )


def _weights(named: Counter[Role]) -> Counter[Role]:
    """A trained model's few buffers and fixed embeddings are not worth a line of their own."""
    weights: Counter[Role] = Counter()
    for role, size in named.items():
        trained = role._replace(is_trainable=True)
        weights[trained if size < LEAST_FROZEN_SHARE * named[trained] else role] += size
    return weights


def name_blocks(
    blocks: list[Block], before: dict[int, Role], after: dict[int, Role]
) -> tuple[Counter[Role], list[Block]]:
    """Return the bytes of each role, and the blocks without one, given the roles at the phase's two ends."""
    named: Counter[Role] = Counter()
    nameless = []
    for block in blocks:
        role = after.get(block.address) if block.survives else None
        if not role and block.is_old:
            role = before.get(block.address)
        if role:
            named[role] += block.size
        else:
            nameless.append(block)
    return named, nameless
