"""What preflight asked for, and the way back to it."""

from __future__ import annotations

import contextlib
import json
import os
import time
from functools import lru_cache
from typing import Any, NamedTuple

from ..events import Message, encode

FOLDER = "PREFLIGHT_RUN"  # the variable that names the folder with the settings and the results
RANK = "PREFLIGHT_RANK"  # the local rank that a process belongs to, inherited by all that it starts
NAP_SECONDS = 0.005

_is_muted = False


class Settings(NamedTuple):
    """The options of the run."""

    steps: int
    gpu: str  # `virtual`, `real` or `none`
    watched_ranks: int  # so many ranks run; any further one ends as it starts
    may_shorten: bool = False  # `steps` is only the default, and heavy steps need fewer
    nnodes: int = 1
    cards: int = 0  # of this node, where that is known
    rehearses: bool = False  # it goes on after `steps`, through the whole run
    walks_until: int = 0  # no step before this one is skipped
    whole_evaluations_until: int = 0  # nor any batch of an evaluation before this step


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


def slot() -> int:
    """Return 0 in the first watched rank, and 1 in the second."""
    return min(local_rank() or 0, 1)


def mute() -> None:
    """Send nothing more from this process, which is ours and not the job's."""
    global _is_muted
    _is_muted = True


def publish(name: str, value: object) -> None:
    """Leave a value for the other rank. The file appears whole, and never replaces one of its name."""
    draft = in_folder(f"draft-{slot()}")
    with open(draft, "w", encoding="utf-8") as file:
        json.dump(value, file)
    with contextlib.suppress(FileExistsError):
        os.link(draft, in_folder(name))
    os.unlink(draft)


def published(name: str) -> Any:
    """Return the first value that either rank has left under this name, or None."""
    with contextlib.suppress(FileNotFoundError), open(in_folder(name), encoding="utf-8") as file:
        return json.load(file)
    return None


def answer_name(pid: int) -> str:
    """Return the name of the file in which the supervisor answers this process."""
    return f"answer-{pid}"


def ask(event: object) -> Any:
    """Send an event, and hold still until the supervisor has answered it."""
    send(event)
    while not is_answered():
        time.sleep(NAP_SECONDS)
    path = in_folder(answer_name(os.getpid()))
    with open(path, encoding="utf-8") as file:
        os.unlink(path)
        return json.load(file)


def is_answered() -> bool:
    """Say whether the supervisor has answered this process."""
    return os.access(in_folder(answer_name(os.getpid())), os.F_OK)


def send(event: object) -> None:
    """Tell the supervisor of an event. One write in append mode keeps the lines of several processes apart."""
    if _is_muted:
        return
    line = json.dumps(encode(Message(os.getpid(), local_rank(), event))) + "\n"
    with open(in_folder("results"), "ab", buffering=0) as results:
        results.write(line.encode())
