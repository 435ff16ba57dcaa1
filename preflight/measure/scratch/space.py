"""Stopping the script before it fills a disk."""

import shutil
from collections.abc import Iterable

from preflight.records.units import GiB, MiB

RESERVE_SHARE = 0.1  # of what is free at the start
LEAST_RESERVE_BYTES = 256 * MiB
MOST_RESERVE_BYTES = 4 * GiB


class SpaceGuard:
    """Watches the free space on the disks of these folders."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._reserves = {folder: _reserve(shutil.disk_usage(folder).free) for folder in folders}

    def is_nearly_full(self) -> bool:
        """Say whether any of the disks is down to its reserve."""
        return any(shutil.disk_usage(folder).free < reserve for folder, reserve in self._reserves.items())


def _reserve(free: int) -> float:
    usual = min(max(free * RESERVE_SHARE, LEAST_RESERVE_BYTES), MOST_RESERVE_BYTES)
    return min(usual, free / 2)
