"""`--live`: proving that the stack works."""

from collections.abc import Callable

from preflight.records.context import Context
from preflight.records.live import Outcome


def run_tests(ctx: Context, say: Callable[[str], None]) -> tuple[Outcome, ...]:
    raise NotImplementedError
