"""How the nodes of a fleet talk: JSON values in torch.distributed's store, and a heartbeat that shows who is alive.

Only the store is used, never a collective, as a collective waits for every member and one of them may be dead.
"""

import json
import os
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from preflight.fleet.rank_info import RankInfo
from preflight.inputs.deadline import Stalled, within
from preflight.records.errors import InputError

T = TypeVar("T")

LEAST_POLL_SECONDS = 0.2
POLLS_PER_SECOND = 2_000  # from all processes together, so that a large fleet does not swamp the store
SPARE_FILES = 256
SOCKETS_PER_NODE = 64  # with --live, every rank of the all-reduce connects too


class Disconnected(Exception):
    """Node 0 cannot be reached, or has stopped answering."""


class Exchange:
    """This process's connection to the store. While it is open, a node's first process sends heartbeats."""

    def __init__(self, rank: RankInfo, seconds: float) -> None:
        self.rank, self.seconds = rank, seconds
        self.old_file_limit: int | None = None  # set if it had to be raised
        self._pause = min(max(LEAST_POLL_SECONDS, rank.processes / POLLS_PER_SECOND), seconds / 4)
        self._asked_at = 0.0
        self._prefix = f"preflight/{rank.attempt}/"
        self._store = self._connect(_store_class())
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "Exchange":
        if self.rank.local_rank == 0:
            self._heartbeat.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join(self._pause + 1)

    def _connect(self, store_class: Any) -> Any:
        rank, patience = self.rank, timedelta(seconds=self.seconds)
        if not rank.leads or rank.launcher_has_store:
            return self._ask(lambda: store_class(rank.address, rank.port, timeout=patience))
        self.old_file_limit = _allow_open_files(SPARE_FILES + rank.processes + SOCKETS_PER_NODE * rank.nodes)
        try:
            return store_class(rank.address, rank.port, is_master=True, timeout=patience, wait_for_workers=False)
        except (RuntimeError, OSError) as error:
            cure = "set MASTER_PORT to a free port, and MASTER_ADDR to this node's address"
            raise InputError(f"cannot open {rank.address}:{rank.port}: {_first_line(error)}; {cure}") from None

    def _ask(self, call: Callable[[], T]) -> T:
        """The store's own timeout does not cover a server that froze."""
        try:
            return within(self.seconds, call)
        except Stalled as error:
            raise Disconnected(str(error)) from None
        except (RuntimeError, OSError):
            raise Disconnected("no connection") from None

    def _beat(self) -> None:
        with suppress(Disconnected):
            while not self._closed.wait(self._pause):
                self.add(f"pulse/{self.rank.node}", 1)

    def add(self, key: str, amount: int) -> int:
        """Add to a counter, and return its new value."""
        return int(self._ask(lambda: self._store.add(self._prefix + key, amount)))

    def put(self, key: str, value: Any) -> None:
        """Store a JSON value."""
        text = json.dumps(value, default=str)
        self._ask(lambda: self._store.set(self._prefix + key, text))

    def get(self, key: str) -> Any:
        """Return a stored value, or None if nobody has put it yet."""
        key = self._prefix + key
        return self._ask(lambda: json.loads(self._store.get(key)) if self._store.check([key]) else None)

    def is_raised(self, flag: str) -> bool:
        """Say whether this flag is set. It may be called at any rate: the store is asked only now and then."""
        if time.monotonic() - self._asked_at < self._pause:
            return False
        self._asked_at = time.monotonic()
        return bool(self.get(flag))

    def collect(
        self, topic: str, nodes: Iterable[int], waiting: Callable[[Collection[int]], None] = lambda nodes: None
    ) -> Iterator[tuple[int, Any]]:
        """Yield what each node puts under `topic/NODE`. One whose heartbeat stops for too long is left out."""
        started = time.monotonic()
        last_beats = dict.fromkeys(nodes, (0, started))
        while last_beats:
            for node, (count, seen) in list(last_beats.items()):
                if (value := self.get(f"{topic}/{node}")) is not None:
                    del last_beats[node]
                    yield node, value
                elif (beats := self.add(f"pulse/{node}", 0)) != count:
                    last_beats[node] = (beats, time.monotonic())
                elif time.monotonic() - seen > self.seconds:
                    del last_beats[node]
            if last_beats:
                waiting(last_beats)
                time.sleep(self._pause)

    def from_leader(self, topic: str) -> Any:
        """Wait for what node 0 puts under this topic."""
        for _, value in self.collect(topic, [0]):
            return value
        raise Disconnected(f"no sign of life in {self.seconds:g} s")

    def wait_for_count(self, key: str, count: int) -> None:
        """Wait until a counter has reached `count`, or the time is up."""
        deadline = time.monotonic() + self.seconds
        while self.add(key, 0) < count and time.monotonic() < deadline:
            time.sleep(self._pause)

    def meeting_place(self, name: str) -> dict[str, Any]:
        """Say where the ranks of an all-reduce find each other: in this store, so that no second port is needed."""
        return {"host": self.rank.address, "port": self.rank.port, "prefix": self._prefix + name}


def _allow_open_files(count: int) -> int | None:
    """The store holds a socket for every process, and 1,024 is a common limit. Gives the old limit if it was less."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
            return soft
    return None


def _store_class() -> Any:
    """torch reads its log level once, at import. Each retry to connect would otherwise print a C++ stack."""
    was_set = "TORCH_CPP_LOG_LEVEL" in os.environ
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            from torch.distributed import TCPStore
    except (ImportError, OSError) as error:
        cure = "start it with the job's own interpreter: `python -m preflight fleet`"
        raise InputError(f"fleet needs torch.distributed, but: {_first_line(error)}; {cure}") from None
    finally:
        if not was_set:
            del os.environ["TORCH_CPP_LOG_LEVEL"]
    return TCPStore


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
