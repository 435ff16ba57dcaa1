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
    id: str
    summary: str
    patterns: tuple[str, ...]  # each begins with plain text, which is what the log is searched for
    fixes: tuple[Fix, ...]
    certainty: Certainty = "certain"
    weight: Weight = Weight.STRONG


def check_with(ids: str, aim: str) -> Fix:
    return Fix(aim, paste=f"preflight --select {ids} -- YOUR LAUNCH COMMAND")


MEASURE = Fix("see what fills the RAM, and what would fit", paste="preflight measure -- YOUR LAUNCH COMMAND")
EARLIER_FAILURE = Fix("look for an earlier failure in the logs of all nodes", paste="cat NODE_LOGS | preflight explain")
