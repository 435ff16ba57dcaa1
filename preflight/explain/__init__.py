"""Why a launch died: stream its log, keep the clues, and weigh them."""

from typing import BinaryIO

from preflight.explain.blocks import read_blocks
from preflight.explain.reader import read_log
from preflight.explain.weigh import weigh
from preflight.records.explanation import Explanation


def explain_log(stream: BinaryIO) -> Explanation:
    """Read a log to its end, and say why its launch died."""
    return weigh(read_log(read_blocks(stream)))
