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
NOTABLE_RAM_BYTES = 2**30


class Memories:
    """The gauges of one loop."""

    def __init__(self, phase: str) -> None:
        self._phase = phase
        self._gauges = {"gpu": Gauge(GPU_NOISE_BYTES), "host": Gauge(RAM_NOISE_BYTES)}
        self._collects_all = False
        self._gpu_peak = 0
        self._sent: dict[str, Growth] = {}

    def observe(self, kept: Mapping[str, Kept], depth: int) -> None:
        """Read both memories, without the garbage that Python has yet to collect."""
        if self._gauges["host"].rate and not self._collects_all:  # a whole collection is slow, so it waits for this
            self._collects_all, self._gauges["host"] = True, Gauge(RAM_NOISE_BYTES)
        gc.collect(2 if self._collects_all and not self._gauges["host"].rate else 1)
        self._gauges["host"].observe(Level(heap_bytes()), kept, depth)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            stats = torch.cuda.memory_stats()
            self._gpu_peak = peak.take_recent()
            level = Level(stats["allocated_bytes.all.current"], stats["allocation.all.current"], self._gpu_peak)
            self._gauges["gpu"].observe(level, kept, depth)

    def needs_more_ticks(self, horizon: int) -> bool:
        """Say whether real ticks must show if a memory grows, or if it stops where a jump could not make it."""
        if self._gauges["host"].rate and not self._collects_all:
            return True
        for kind, gauge in self._gauges.items():
            if gauge.is_unsure or (kind == "host" and self._collects_all and gauge.is_new):
                return True
            is_followed = gauge.keeper is not None and gauge.keeper.is_list
            if (
                gauge.rate
                and not is_followed
                and gauge.ticks < LONGEST_WATCH
                and gauge.fastest * horizon > self._room(kind) > 0
            ):
                return True
        return False

    @property
    def is_unsure(self) -> bool:
        """Whether a memory has begun to rise, and more ticks must show if that goes on."""
        return any(gauge.is_unsure for gauge in self._gauges.values())

    def _room(self, kind: str) -> int:
        if kind == "host":
            return NOTABLE_RAM_BYTES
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
