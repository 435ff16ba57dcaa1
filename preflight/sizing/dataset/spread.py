"""How far the mean of a sample may be from the true one."""

import math
from collections.abc import Sequence

STANDARD_ERRORS = 3.5  # a little more than the usual three, as sizes have long tails


def sampling_error(values: Sequence[float], share_seen: float = 0.0) -> float:
    """Give the error as a share of the mean. It shrinks to nothing as the sample becomes the whole."""
    if share_seen >= 1 or not any(values):
        return 0.0
    if len(values) < 2:
        return 1.0
    mean = sum(values) / len(values)
    variance = sum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return STANDARD_ERRORS * math.sqrt(variance / len(values) * (1 - share_seen)) / mean
