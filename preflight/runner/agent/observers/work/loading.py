"""Times the first batches of each dataset, in whichever process makes them."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from functools import lru_cache
from typing import Any

import torch

from ....events import BatchTimed
from ... import dispatch, hooks
from ...channel import send

TIMED_BATCHES = 6  # of one dataset in one process
CALIBRATION_CALLS = 20


class _Fetch(threading.local):
    """The batch that this thread is making."""

    is_open = False
    dataset: str | None = None  # where the batch is being timed
    began = (0.0, 0.0)
    operators = 0


_fetch = _Fetch()
_timed: Counter[str] = Counter()


def install() -> None:
    """Time loaders from now on."""
    hooks.fetch_starts.connect(_on_start)
    hooks.fetch_ends.connect(_on_end)


def is_fetching() -> bool:
    """Whether this thread is inside a dataset, or its collate function."""
    return _fetch.is_open


def dataset_name(dataset: Any) -> str:
    """Return what tells a dataset from the job's others, in its workers too."""
    with contextlib.suppress(Exception):  # it need not have a length
        return f"{type(dataset).__name__} of {len(dataset)}"
    return type(dataset).__name__


def _on_start(dataset: Any) -> None:
    _fetch.is_open = True
    name = dataset_name(dataset)
    if _timed[name] >= TIMED_BATCHES or _fetch.dataset:
        return
    _timed[name] += 1
    dispatch.operator_ran.connect(_count_operator)
    _fetch.dataset, _fetch.operators, _fetch.began = name, 0, _clocks()


def _count_operator(call: dispatch.Call, result: Any) -> None:
    _fetch.operators += 1


def _on_end() -> None:
    _fetch.is_open = False
    if not _fetch.dataset:
        return
    seconds, blocked = (now - then for now, then in zip(_clocks(), _fetch.began))
    dispatch.operator_ran.listeners.remove(_count_operator)
    if _fetch.operators:
        seconds = max(seconds - _fetch.operators * _seconds_to_follow(), 0)
    send(BatchTimed(_fetch.dataset, seconds, max(blocked, 0)))
    _fetch.dataset = None


def _clocks() -> tuple[float, float]:
    """Return this thread's seconds on a CPU, and asleep. Those in a busy machine's queue for a CPU are neither."""
    try:
        with open("/proc/thread-self/schedstat", "rb") as file:
            queued = int(file.read().split()[1]) / 1e9
    except OSError:
        return time.thread_time(), 0
    running = time.thread_time()
    return running, time.monotonic() - running - queued


@lru_cache(maxsize=None)
def _seconds_to_follow() -> float:
    """Measure what the agent adds to each operator that it follows."""
    number = torch.zeros(1, device="cpu")
    began = time.thread_time()
    for _ in range(CALIBRATION_CALLS):
        number.neg()
    return (time.thread_time() - began) / CALIBRATION_CALLS
