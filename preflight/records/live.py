"""What the tests of `--live` found."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

TIME_LIMIT_VARIABLE = "PREFLIGHT_LIVE_SECONDS"

State = Literal["ok", "skipped", "error", "wrong", "crash", "hang"]


class Outcome(NamedTuple):
    """How one test ended."""

    test: str  # imports, gpu, allreduce or loader
    subject: str  # a module's name, a GPU's number, the backend or the workers' start method
    state: State
    message: str  # what worked, why it was skipped, or what went wrong
    evidence: tuple[str, ...] = ()  # where it stopped, and the last that it printed

    @property
    def is_broken(self) -> bool:
        """Whether it ran and did not succeed."""
        return self.state not in ("ok", "skipped")


class LocalRanks(NamedTuple):
    """One node's share of an all-reduce."""

    backend: str
    ranks: int


def cause_of(outcomes: Iterable[Outcome]) -> Outcome:
    """Pick the one that explains the others: ranks wait for, or lose their connection to, one that broke first."""
    order = ("crash", "wrong", "error", "hang", "skipped", "ok")
    return min(outcomes, key=lambda outcome: order.index(outcome.state))
