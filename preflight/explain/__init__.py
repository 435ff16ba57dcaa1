"""Why a launch died: stream its log, keep the clues, and weigh them."""

from itertools import chain, islice
from typing import BinaryIO

from preflight.explain.blocks import read_blocks
from preflight.explain.reader import read_log
from preflight.explain.weigh import weigh
from preflight.inputs import secrets
from preflight.records.explanation import Explanation

SEARCHED_BLOCKS = 2  # for secrets that an error may repeat: a job prints its variables and flags at its start


def explain_log(stream: BinaryIO) -> Explanation:
    """Read a log to its end, and say why its launch died."""
    blocks = read_blocks(stream)
    start = list(islice(blocks, SEARCHED_BLOCKS))
    secrets.learn(block.decode(errors="replace") for block in start)
    return weigh(read_log(chain(start, blocks)))
