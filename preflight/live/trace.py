"""`--trace`: one training step on fake tensors."""

from collections.abc import Callable

from preflight.records.context import Context
from preflight.records.sizes import Sizes


def trace_step(ctx: Context, python: str | None, say: Callable[[str], None]) -> Sizes:
    """The context's sizes with the trace added, or with a note on why there is none."""
    raise NotImplementedError
