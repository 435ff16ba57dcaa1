"""Reading the small files of /proc, /sys and /etc. One that is missing, unreadable or garbled is simply unknown."""

import os

from preflight.records.units import KiB, MiB

MAX_BYTES = 8 * MiB  # the mount table of a node with thousands of containers is the largest
MAX_DIGITS = 20  # the kernel's numbers have 64 bits


def read_bytes(path: str, limit: int = MAX_BYTES) -> bytes | None:
    """Without Python's file objects, which cost more than the read. A pipe reads as empty, and never blocks."""
    data = b""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            while len(data) < limit and (chunk := os.read(descriptor, min(64 * KiB, limit - len(data)))):
                data += chunk
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
    return data


def read(path: str) -> str:
    """Return a file's text, which is empty if it cannot be read."""
    return (read_bytes(path) or b"").decode(errors="replace")


def to_number(word: str) -> int | None:
    """None for anything but digits, so also for `max` and `-1`."""
    word = word.strip()
    return int(word) if word.isascii() and word.isdigit() and len(word) <= MAX_DIGITS else None


def read_number(path: str) -> int | None:
    """Return the number that a file holds."""
    return to_number(read(path))


def read_table(path: str) -> dict[str, int]:
    """Lines of a name and a number, such as `oom_kill 3` or `MemFree: 812 kB`. Sizes become bytes."""
    table = {}
    for line in read(path).splitlines():
        words = line.split()
        in_kib = words[-1:] == ["kB"]
        if len(words) > 1 + in_kib and (number := to_number(words[-1 - in_kib])) is not None:
            table[words[0].rstrip(":")] = number * KiB if in_kib else number
    return table


def names_in(folder: str) -> list[str] | None:
    """List a folder, or return None if it cannot be read."""
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return None
