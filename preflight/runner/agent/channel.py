"""What preflight asked for, and the way back to it."""

from __future__ import annotations

import json
import os
from functools import lru_cache
from typing import NamedTuple

from ..events import Message, encode

FOLDER = "PREFLIGHT_RUN"  # the variable that names the folder with the settings and the results
RANK = "PREFLIGHT_RANK"  # the local rank that a process belongs to, inherited by all that it starts


class Settings(NamedTuple):
    """The options of the run."""

    steps: int
    cycle_batches: int  # under `--cycle`, the length to which loaders are cut; otherwise 0
    gpu: str  # `virtual`, `real` or `none`
    watched_ranks: int  # so many ranks run; any further one ends as it starts


def in_folder(name: str) -> str:
    """Return the path of a file that preflight and all ranks can see."""
    return os.path.join(_folder(), name)


@lru_cache(maxsize=None)
def _folder() -> str:
    return os.environ[FOLDER]


@lru_cache(maxsize=None)
def settings() -> Settings:
    """Return the options of the run."""
    with open(in_folder("argument"), encoding="utf-8") as file:
        return Settings(**json.load(file))


def local_rank() -> int | None:
    """Return the rank that this process belongs to: None in a launcher, and in a script that has yet to show it."""
    return int(os.environ[RANK]) if RANK in os.environ else None


def send(event: object) -> None:
    """Tell the supervisor of an event. One write in append mode keeps the lines of several processes apart."""
    line = json.dumps(encode(Message(os.getpid(), local_rank(), event))) + "\n"
    with open(in_folder("results"), "ab", buffering=0) as results:
        results.write(line.encode())
