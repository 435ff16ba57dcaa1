"""What a well-known message means."""

from enum import IntEnum
from typing import NamedTuple

from preflight.records.explanation import Certainty
from preflight.records.result import Fix


class Weight(IntEnum):
    """A clue counts only when there is none of a greater weight."""

    BARE = 0  # it died, and that is all
    ECHO = 1  # what a rank says when another has died
    VAGUE = 2  # a real failure, which another may lie behind
    STRONG = 3


class Signature(NamedTuple):
    """A kind of failure, the messages that tell of it, and its cures."""

    id: str
    summary: str
    patterns: tuple[str, ...]  # each begins with plain text, which is what the log is searched for
    fixes: tuple[Fix, ...]
    certainty: Certainty = "certain"
    weight: Weight = Weight.STRONG
    only_raised: bool = False  # outside an exception's message, it is no more than a warning
    frame: str = ""  # if given, it counts only for an exception whose innermost frames match this


def check_with(ids: str, aim: str) -> Fix:
    """Return a fix that runs some of our checks on the job."""
    return Fix(aim, paste=f"preflight --select {ids} -- YOUR LAUNCH COMMAND")


MEASURE = Fix("see what fills the RAM, and what would fit", paste="preflight measure -- YOUR LAUNCH COMMAND")
EARLIER_FAILURE = Fix("look for an earlier failure in the logs of all nodes", paste="cat NODE_LOGS | preflight explain")
