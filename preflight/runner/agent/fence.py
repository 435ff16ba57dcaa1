"""Python's side of the sandbox's fence, which `sandbox/native/fence.h` describes. The supervisor uses it too."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache

SETTINGS = "PREFLIGHT_SCRATCH"  # the variable with the library's settings, one on each line

# In the sandbox's own folder:
REGISTRY = "registry"
SINK = "sink"  # the port of the server that answers in the place of all others
HELD = "held"  # a log of what was held back: a kind, a space, and what it was aimed at
RECEIVED = "received"  # a log of the bodies that came from outside: a size, a space, and a CRC-32

_LISTENING = "0A"


class Fence:
    """The fence around one run, through the files in its folder."""

    def __init__(self, folder: str, is_up: bool) -> None:
        self.folder = folder
        self.is_up = is_up

    @classmethod
    def around_this_process(cls) -> Fence | None:
        """Return the fence that the library was told of, or None if there is no sandbox."""
        if SETTINGS not in os.environ:
            return None
        _, _, folder, _, is_up = os.environ[SETTINGS].split("\n")[:5]
        return cls(folder, is_up == "1")

    def register(self, key: str) -> None:
        """Add an address or a pass to the registry."""
        os.close(os.open(os.path.join(self.folder, REGISTRY, key), os.O_CREAT, 0o400))

    def append(self, log: str, record: str) -> None:
        """Add a record to a log, in one write."""
        with open(os.path.join(self.folder, log), "ab", buffering=0) as file:
            file.write(os.fsencode(record) + b"\0")

    def records(self, log: str) -> list[str]:
        """Return all that a log holds."""
        with suppress(FileNotFoundError), open(os.path.join(self.folder, log), "rb") as file:
            return os.fsdecode(file.read()).split("\0")[:-1]
        return []

    def sink_port(self) -> int:
        """Return the port, on 127.0.0.1, to which a request is sent that must not leave."""
        return int(self.records(SINK)[0])

    def is_own_server(self, host: str, port: int) -> bool:
        """Say whether a process of the run has bound this TCP port, on this machine."""
        keys = os.listdir(os.path.join(self.folder, REGISTRY))
        return any(key.startswith(f"tcp-{port}-") for key in keys) and is_this_machine(host)


def is_vacant(host: str, port: int) -> bool:
    """Say whether this is a port of this machine on which nothing listens, so that the real job is refused too."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(FileNotFoundError), open(table, encoding="ascii") as file:
            for line in file:
                _, address, _, state = line.split()[:4]
                if state == _LISTENING and address.endswith(f":{port:04X}"):
                    return False
    return is_this_machine(host)


@lru_cache(maxsize=None)
def is_this_machine(host: str) -> bool:
    """A route to this machine starts where it ends. Connecting a datagram socket finds the route and sends nothing."""
    import socket

    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        if str(address[0]).startswith("127.") or address[0] in ("0.0.0.0", "::", "::1"):
            return True
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return bool(probe.getsockname()[0] == address[0])
    except (OSError, UnicodeError):
        return False
