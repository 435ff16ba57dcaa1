"""Reading the GPU's memory and the RAM at each tick, and reporting what grows."""

from __future__ import annotations

import gc
from typing import Mapping

import torch

from ....records.observations import Growth
from ..channel import send
from ..heap import heap_bytes
from ..observers.gpu import peak
from .growth import Gauge, Level
from .listening import Kept

GPU_NOISE_BYTES, RAM_NOISE_BYTES = 1024, 8192  # a tick. A list of losses takes less
LONGEST_WATCH = 150  # ticks, in which most queues fill
NOTABLE_RAM_BYTES = 2**29  # over the whole loop
TICKS_BETWEEN_COLLECTIONS = 3


class Memories:
    """The gauges of one loop."""

    def __init__(self, phase: str) -> None:
        self._phase = phase
        self._gauges = {"gpu": Gauge(GPU_NOISE_BYTES), "host": Gauge(RAM_NOISE_BYTES)}
        self._ticks = self._collected_bytes = 0
        self._collection: tuple[int, int] | None = None  # the tick of the last whole one, and the heap after it
        self._is_ram_confirmed = False
        self._gpu_peak = 0
        self._sent: dict[str, Growth] = {}

    def observe(self, kept: Mapping[str, Kept], depth: int) -> None:
        """Read both memories, without the young garbage that Python has yet to collect."""
        self._ticks += 1
        gc.collect(1)
        self._gauges["host"].observe(Level(heap_bytes() + self._collected_bytes), kept, depth)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            stats = torch.cuda.memory_stats()
            self._gpu_peak = peak.take_recent()
            level = Level(stats["allocated_bytes.all.current"], stats["allocation.all.current"], self._gpu_peak)
            self._gauges["gpu"].observe(level, kept, depth)

    def needs_more_ticks(self, horizon: int) -> bool:
        """Say whether real ticks must show if a memory grows. `horizon` is roughly how many the loop has left."""
        host = self._gauges["host"]
        if host.rate * horizon > NOTABLE_RAM_BYTES and not self._is_ram_confirmed:
            self._tell_growth_from_garbage()
            return not self._is_ram_confirmed
        is_host_unsure = host.is_unsure and host.last_gain * horizon > NOTABLE_RAM_BYTES
        if is_host_unsure or self._gauges["gpu"].is_unsure:
            return True
        return self._phase == "training" and any(self._may_level_off(kind, horizon) for kind in self._gauges)

    def _tell_growth_from_garbage(self) -> None:
        """Compare the heap after two whole collections, which are too slow for every tick."""
        if self._collection and self._ticks < self._collection[0] + TICKS_BETWEEN_COLLECTIONS:
            return
        before = heap_bytes()
        gc.collect()
        earlier, self._collection = self._collection, (self._ticks, heap_bytes())
        self._collected_bytes += before - self._collection[1]
        if not earlier:
            return
        rate = self._gauges["host"].rate
        self._is_ram_confirmed = self._collection[1] - earlier[1] > rate * (self._ticks - earlier[0]) / 2
        if not self._is_ram_confirmed:
            self._gauges["host"], self._collection = Gauge(2 * rate), None

    def _may_level_off(self, kind: str, horizon: int) -> bool:
        """A list's length follows the jumps, and so shows its bound. Anything else must be watched for a while."""
        gauge = self._gauges[kind]
        if not gauge.rate or (gauge.keeper and gauge.keeper.is_list) or gauge.ticks >= LONGEST_WATCH:
            return False
        return gauge.fastest * horizon > self._room(kind) > 0

    def _room(self, kind: str) -> int:
        if kind == "host":
            return 2 * NOTABLE_RAM_BYTES
        return int(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory - self._gpu_peak)

    def skip(self, level: int, rounds: int) -> None:
        """Account for a jump."""
        for gauge in self._gauges.values():
            gauge.skip(level, rounds)

    def report(self, tick: int) -> None:
        """Send each growth that has changed."""
        for kind, gauge in self._gauges.items():
            earlier = self._sent.get(kind)
            if not (gauge.most_hidden or (earlier and earlier.unseen)):
                continue
            growth = Growth(
                memory=kind,
                phase=self._phase,
                per_tick=gauge.fastest,
                unseen=gauge.most_hidden,
                line=gauge.keeper.line if gauge.keeper else None,
                is_certain=(self._phase == "evaluation" and gauge.is_plain)
                or bool(gauge.keeper and gauge.keeper.is_list),
                seen_ticks=max(tick - gauge.most_hidden // max(gauge.fastest, 1), 0),
            )
            if growth != earlier:
                self._sent[kind] = growth
                send(growth)
