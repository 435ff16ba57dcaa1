"""torch's peak counters, which the script still sees as if only it reset them."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

_C: Any = torch._C
_COUNTERS = ("allocated_bytes", "reserved_bytes")


class Counters:
    """Keeps each peak across a reset, whether ours or the script's."""

    def __init__(self) -> None:
        self._read, self._reset = _C._cuda_memoryStats, _C._cuda_resetPeakMemoryStats
        self._ours: Counter[tuple[int, str]] = Counter()  # by device and counter: peaks from before a reset
        self._theirs: Counter[tuple[int, str]] = Counter()
        _C._cuda_memoryStats = self._read_for_script
        _C._cuda_resetPeakMemoryStats = self._reset_for_script
        _C._accelerator_resetPeakStats = self._reset_for_script

    def _keep(self, device: int) -> None:
        stats = self._read(device)
        for counter in _COUNTERS:
            for kept in (self._ours, self._theirs):
                kept[device, counter] = max(kept[device, counter], stats[counter]["all"]["peak"])
        self._reset(device)

    def _read_for_script(self, device: int) -> Any:
        stats = self._read(device)
        for counter in _COUNTERS:
            stats[counter]["all"]["peak"] = max(stats[counter]["all"]["peak"], self._theirs[device, counter])
        return stats

    def _reset_for_script(self, device: int) -> None:
        self._keep(device)
        for counter in _COUNTERS:
            del self._theirs[device, counter]

    def take(self) -> tuple[int, int, int]:
        """Return the fullest card since the last call, with its allocated peak, and the highest reserved peak."""
        devices = range(_C._cuda_getDeviceCount())
        for device in devices:
            self._keep(device)
        peaks, self._ours = self._ours, Counter()
        fullest = max(devices, key=lambda device: peaks[device, "allocated_bytes"])
        return fullest, peaks[fullest, "allocated_bytes"], max(peaks[device, "reserved_bytes"] for device in devices)
