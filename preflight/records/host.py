"""The host's part of a machine."""

from collections.abc import Mapping
from dataclasses import field
from typing import NamedTuple

from preflight.records.fieldtypes import NOT_STORED, CountLimit, Size, SizeLimit
from preflight.records.record import record


class Process(NamedTuple):
    """Another process that holds memory. Its arguments are never kept: they may hold secrets."""

    pid: int | None = None
    name: str | None = None
    memory: Size | None = None


@record
class Memory:
    """The host's RAM and the limits on it."""

    total: Size | None = None
    available: Size | None = None  # page cache and ZFS ARC above its minimum count as free
    swap: Size | None = None  # free swap that the job may use, after the cgroup's own cap
    limit: SizeLimit | None = None  # the tightest enforced cap
    limit_available: Size | None = None  # the least headroom under any cap, with page cache counted as free
    limit_source: str | None = None  # `cgroup memory.max`
    throttle: Size | None = None  # cgroup `memory.high`: stalls, and never kills
    oom_kills: int | None = None
    processes: tuple[Process, ...] | None = None  # the largest holders, when much is in use


@record
class Shm:
    """/dev/shm."""

    size: SizeLimit | None = None
    free: SizeLimit | None = None


class IgnoredLine(NamedTuple):
    """A line that has no effect."""

    number: int
    text: str
    reason: str
    key: str | None = None  # what it seems meant to set, such as `wsl2.memory`


class WslConfig(NamedTuple):
    """The limits that the file sets, and the lines that WSL ignores."""

    memory: int | None = None  # as written: WSL forces it into 256 MiB to the host's RAM, and 0 is the default
    swap: int | None = None
    processors: int | None = None
    dropped: tuple[IgnoredLine, ...] = ()


@record
class Wsl:
    """What can be seen of WSL's VM and of Windows."""

    host_memory: Size | None = None
    config: str | None = None  # the text of .wslconfig; None when there is no such file
    config_path: str | None = None  # where WSL looks for it
    config_unknown: str | None = None  # why we could not tell whether there is one
    edited_since_boot: bool | None = None
    misplaced: tuple[str, ...] | None = None  # files that look like its settings, and that WSL never reads
    version: int | None = None  # 1 has no VM, and no .wslconfig
    settings: WslConfig = field(default=WslConfig(), compare=False, metadata=NOT_STORED)  # what WSL makes of `config`


class NcclLine(NamedTuple):
    """A line of one of NCCL's config files, split as NCCL splits it."""

    file: str | None = None
    name: str | None = None
    value: str | None = None


@record
class Network:
    """What the ranks can talk over."""

    interfaces: tuple[str, ...] | None = None  # up, and with an address
    infiniband: bool | None = None
    busy_ports: tuple[int, ...] | None = None
    addresses: Mapping[str, str] | None = None  # each interface's first
    infiniband_devices: tuple[str, ...] | None = None  # with an active port
    hostname_is_loopback: bool | None = None  # /etc/hosts gives this machine's name a 127.x address
    nccl_lines: tuple[NcclLine, ...] | None = None  # those in effect are in the machine's `env` too


class Disk(NamedTuple):
    """A file system that the job uses."""

    path: str | None = None  # where it is mounted
    free: Size | None = None
    folder: str | None = None  # the job's folder that is on it, as the job spells it; `.` is the working directory
    writable: bool | None = None  # whether that folder can be written, or made


@record
class Limits:
    """What a process may hold: its ulimits."""

    open_files: CountLimit | None = None
    locked_memory: SizeLimit | None = None
    processes: CountLimit | None = None  # threads count too: the least of `ulimit -u` and the room under `pids.max`
    open_files_hard: CountLimit | None = None  # a process may raise its own limit this far
    address_space: SizeLimit | None = None
