"""The unreclaimable RAM of a process tree, from /proc. Summed RSS would count a forked worker's shared pages again."""

import re
from collections.abc import Sequence

from preflight.records.units import KiB


def read_proc(pid: int, name: str) -> bytes:
    """Empty once the process has ended."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _total(text: bytes, *fields: bytes) -> int:
    return KiB * sum(map(int, re.findall(rb"^(?:%s):\s+(\d+)" % b"|".join(fields), text, re.MULTILINE)))


def own_bytes(pid: int) -> int:
    """All of one process's anonymous pages, shared with its children or not. Instant, whatever their number."""
    status = read_proc(pid, "status")
    return (
        _total(status, b"RssAnon", b"VmSwap") if b"RssAnon" in status else _total(read_proc(pid, "smaps"), b"Anonymous")
    )


def resident_shared_bytes(pid: int) -> int:
    return _total(read_proc(pid, "status"), b"RssShmem")


def tree_bytes(pids: Sequence[int]) -> int:
    """Each page once. The kernel walks every page table for it: about a second for 100 GiB."""
    return sum(map(_share, pids))


def _share(pid: int) -> int:
    rollup = read_proc(pid, "smaps_rollup")
    return _total(rollup, b"Pss_Anon", b"SwapPss") if b"Pss_Anon" in rollup else share_in(read_proc(pid, "smaps"))


def share_in(smaps: bytes) -> int:
    """Before Linux 5.3, and under gVisor: each mapping's proportional size, as far as the mapping is anonymous."""
    mappings = re.findall(rb"^Rss:\s+(\d+).*?^Pss:\s+(\d+).*?^Anonymous:\s+(\d+)", smaps, re.MULTILINE | re.DOTALL)
    return KiB * sum(int(pss) * int(anonymous) // int(rss) for rss, pss, anonymous in mappings if int(rss))
