"""Where an HTTP request may go, and the record of what comes back."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from ...fence import RECEIVED, Fence, is_vacant

Route = Literal["out", "sink", "as it is"]

# Reads that are not GETs: the Hub's file sizes, and the tokens without which a bucket cannot be read.
_OTHER_READS = r"/api/\w+/[^?]+/paths-info/[^/]*$|^/latest/api/token$|/oauth2/(v[\d.]+/)?token$"
_GOOGLE_TOKENS = ("oauth2.googleapis.com", "/token")

_is_reading = ContextVar("is_reading", default=False)


class Router:
    """Decides on the requests of one process."""

    def __init__(self, fence: Fence) -> None:
        self.fence = fence
        self._read_from: set[tuple[str, int]] = set()

    def route(self, method: str, host: str, port: int, path: str, is_upgrade: bool = False) -> Route:
        """Send a read out, and anything else to the sink. The run's own servers, even future ones, get all as it is."""
        if self.fence.is_own_server(host, port):
            return "as it is"
        if not is_upgrade and _is_read(method.upper(), host, path.partition("?")[0]):
            self._read_from.add((host, port))
            return "out"
        may_be_connected = (host, port) in self._read_from
        if not self.fence.is_up or (not may_be_connected and is_vacant(host, port)):
            return "as it is"
        return "sink"

    def give_passes(self, socket: Any) -> None:
        """Have each TCP socket that is connected within `reading` let through the fence, once."""

        def with_pass(real: Any) -> Any:
            def connect(self_socket: Any, address: Any) -> Any:
                is_tcp = self_socket.type == socket.SOCK_STREAM and self_socket.family != socket.AF_UNIX
                if _is_reading.get() and is_tcp and self.fence.is_up:
                    self.fence.register(f"pass-{os.fstat(self_socket.fileno()).st_ino}")
                return real(self_socket, address)

            return connect

        socket.socket.connect = with_pass(socket.socket.connect)
        socket.socket.connect_ex = with_pass(socket.socket.connect_ex)


def _is_read(method: str, host: str, path: str) -> bool:
    if method in ("GET", "HEAD"):
        return True
    return method in ("POST", "PUT") and (bool(re.search(_OTHER_READS, path)) or (host, path) == _GOOGLE_TOKENS)


@contextmanager
def reading() -> Iterator[None]:
    """Let this thread or task connect to any server."""
    token = _is_reading.set(True)
    try:
        yield
    finally:
        _is_reading.reset(token)


class Body:
    """A response's content as it arrives. Only a file with the size and checksum of a whole one is a download."""

    def __init__(self, fence: Fence) -> None:
        self._fence = fence
        self._size = self._checksum = 0

    def add(self, data: Any) -> None:
        """Take in the next bytes."""
        from zlib import crc32

        self._size += len(data)
        self._checksum = crc32(data, self._checksum)

    def end(self) -> None:
        """Record the body, which is complete."""
        if self._size:
            self._fence.append(RECEIVED, f"{self._size} {self._checksum}")
        self._size = self._checksum = 0
