"""The unreclaimable RAM of a process tree, from /proc. Summed RSS would count a forked worker's shared pages again."""

import re
from collections.abc import Sequence

from preflight.records.units import KiB


def read_proc(pid: int, name: str) -> bytes:
    """Read one of a process's files. It is empty once the process has ended."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _total(text: bytes, *fields: bytes) -> int:
    return KiB * sum(map(int, re.findall(rb"^(?:%s):\s+(\d+)" % b"|".join(fields), text, re.MULTILINE)))


def own_bytes(pid: int) -> int:
    """Return all of one process's anonymous pages, shared with its children or not. It is instant."""
    status = read_proc(pid, "status")
    if b"RssAnon" in status:
        return _total(status, b"RssAnon", b"VmSwap")
    return _total(read_proc(pid, "smaps"), b"Anonymous")


def resident_shared_bytes(pid: int) -> int:
    """Return the shared memory that a process has touched."""
    return _total(read_proc(pid, "status"), b"RssShmem")


def tree_bytes(pids: Sequence[int]) -> int:
    """Count each page of these processes once. The kernel walks every page table for it: about a second for 100 GiB."""
    return sum(map(_share, pids))


def _share(pid: int) -> int:
    rollup = read_proc(pid, "smaps_rollup")
    return _total(rollup, b"Pss_Anon", b"SwapPss") if b"Pss_Anon" in rollup else share_in(read_proc(pid, "smaps"))


def share_in(smaps: bytes) -> int:
    """Add up the anonymous part of each mapping's proportional size. Linux before 5.3 and gVisor give no total."""
    mappings = re.findall(rb"^Rss:\s+(\d+).*?^Pss:\s+(\d+).*?^Anonymous:\s+(\d+)", smaps, re.MULTILINE | re.DOTALL)
    return KiB * sum(int(pss) * int(anonymous) // int(rss) for rss, pss, anonymous in mappings if int(rss))


def parent_of(pid: int) -> int:
    """Return the id of a process's parent, or 0 once it has ended."""
    found = re.search(rb"^PPid:\s+(\d+)", read_proc(pid, "status"), re.MULTILINE)
    return int(found[1]) if found else 0


def is_working(pid: int) -> bool:
    """Say whether a process is running or waiting for a disk at this instant."""
    return re.search(rb"^State:\s+[RD]", read_proc(pid, "status"), re.MULTILINE) is not None
