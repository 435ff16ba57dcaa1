"""How many steps run before the quick look ends, or the rehearsal begins."""

from __future__ import annotations

from typing import Any

from . import dispatch, hooks
from .channel import publish, published, settings

LEAST_STEPS = 2  # the second is the first to run beside the optimizer's state
HEAVY_OPERATORS = 20_000  # from the first backward pass to the first step's end: several seconds a step

_shortened: int | None = None


def count() -> int:
    """Return their number, which is settled once the first step has ended."""
    return _shortened or settings().steps


def install() -> None:
    """Make do with fewer steps where each is heavy. Call it before anything else listens for a step's end."""
    before: list[int] = []

    def on_backward() -> None:
        if not before:
            before.append(dispatch.count())

    def on_step(number: int, optimizer: Any) -> None:
        global _shortened
        if number == 1 and before:
            publish("heavy-steps", dispatch.count() - before[0] > HEAVY_OPERATORS)  # the first rank decides for both
            _shortened = LEAST_STEPS if published("heavy-steps") else None

    if settings().may_shorten:
        hooks.backward_starts.connect(on_backward)
        hooks.step_ends.connect(on_step)
