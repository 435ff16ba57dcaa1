"""The host's part of a machine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from preflight.records.fieldtypes import CountLimit, Size, SizeLimit


class Process(NamedTuple):
    """Another process that holds memory. Its arguments are never kept: they may hold secrets."""

    pid: int | None = None
    name: str | None = None
    memory: Size | None = None


@dataclass(frozen=True)
class Memory:
    total: Size | None = None
    available: Size | None = None  # page cache and ZFS ARC above its minimum count as free
    swap: Size | None = None  # free swap that the job may use, after the cgroup's own cap
    limit: SizeLimit | None = None  # the tightest enforced cap
    limit_available: Size | None = None  # the least headroom under any cap, with page cache counted as free
    limit_source: str | None = None  # `cgroup memory.max`
    throttle: Size | None = None  # cgroup `memory.high`: stalls, and never kills
    oom_kills: int | None = None
    processes: tuple[Process, ...] | None = None  # the largest holders, when much is in use


@dataclass(frozen=True)
class Shm:
    size: SizeLimit | None = None
    free: SizeLimit | None = None


@dataclass(frozen=True)
class Wsl:
    host_memory: Size | None = None
    config: str | None = None  # the text of .wslconfig; None when there is no such file


@dataclass(frozen=True)
class Network:
    interfaces: tuple[str, ...] | None = None  # up, and with an address
    infiniband: bool | None = None
    busy_ports: tuple[int, ...] | None = None
    addresses: Mapping[str, str] | None = None


class Disk(NamedTuple):
    path: str | None = None
    free: Size | None = None


@dataclass(frozen=True)
class Limits:
    open_files: CountLimit | None = None
    locked_memory: SizeLimit | None = None
    processes: CountLimit | None = None
