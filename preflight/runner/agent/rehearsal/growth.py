"""Following a memory that grows from tick to tick, through the ticks that are skipped too. Pure."""

from __future__ import annotations

from collections import deque
from typing import Mapping, NamedTuple

from .listening import Kept

WINDOW = 4  # gains in a row that show growth
MOST_FALSE_STARTS = 2  # rises that came to nothing, after which a memory is taken to vary with its batches
EVEN = 0.1  # by which gains may differ and still count as the same


class Level(NamedTuple):
    """One memory at the end of a tick."""

    held: int
    blocks: int | None = None  # the allocations in it, where that is known
    peak: int = 0  # during the tick


class Keeper(NamedTuple):
    """The line that keeps what grows."""

    line: str
    is_list: bool


class Gauge:
    """One memory. Skipped ticks add to `hidden`, which goes again if the script lets go of what it kept."""

    def __init__(self, noise: int) -> None:
        self.rate = 0  # of what is held, in bytes a tick
        self.hidden = 0
        self._most_hidden = 0  # before the script last let go
        self.fastest = 0  # the rate of the peak, which rises twice as fast where a tensor is joined to a copy of itself
        self.keeper: Keeper | None = None
        self.ticks = 0  # real ones for which it has grown
        self.is_plain = False  # it grows evenly or in number, which unlike batches do not do by chance
        self._rises = 0  # in a row
        self._false_starts = 0
        self._noise = noise
        self._levels: deque[Level] = deque(maxlen=WINDOW + 1)
        self._kept: deque[Mapping[str, Kept]] = deque(maxlen=3)
        self._peak_factor = 1.0
        self._floor = 0  # what was held before the growth
        self._skipped = 0  # bytes, by the last jump
        self._bound: int | None = None  # what it had grown by when the script let go, as it will again
        self._by_round: dict[int, list[int]] = {}  # at the start of each round, by level

    @property
    def is_unsure(self) -> bool:
        """Whether it has begun to rise, and more ticks must show if that goes on."""
        if self.rate or not 0 < self._rises < 2 * WINDOW:
            return False
        held = [level.held for level in self._levels]
        return self._false_starts <= MOST_FALSE_STARTS or held[-1:] == [max(held, default=None)]

    @property
    def last_gain(self) -> int:
        """What the last tick added."""
        return sum(self._gains()[-1:])

    @property
    def most_hidden(self) -> int:
        """The most that the skipped ticks would have added to a peak."""
        return max(self._most_hidden, round(self.hidden * self._peak_factor))

    def _gains(self) -> list[int]:
        levels = list(self._levels)
        return [after.held - before.held for before, after in zip(levels, levels[1:])]

    def observe(self, level: Level, kept: Mapping[str, Kept], depth: int = 0) -> None:
        """Take in one tick, which has ended a round of the level `depth`."""
        before = self._levels[-1] if self._levels else level
        self._levels.append(level)
        self._kept.append(kept)
        gain = level.held - before.held
        self._false_starts += self._rises > 0 and gain < -self._noise
        self._rises = self._rises + 1 if gain > self._noise else 0
        if self._skipped and gain > 2 * self.rate:  # it follows a counter, so the jump has made it real
            self.hidden = max(self.hidden - gain, 0)
        self._skipped = 0
        if self.fastest and gain < 0 and level.held - self._floor < (before.held - self._floor) / 2:
            self._bound = max(self._bound or 0, self.hidden)
            self._most_hidden, self.hidden, self._floor = self.most_hidden, 0, level.held
        elif not depth:
            self._find_rate()
        for number in range(1, depth + 1):
            self._by_round.setdefault(number, []).append(level.held + self.hidden)

    def _find_rate(self) -> None:
        gains, levels = self._gains(), list(self._levels)
        if self.rate:
            has_stopped = self._keeper_has_stopped() if self.keeper else max(gains[-2:], default=1) <= self._noise
            self.rate, self.ticks = (0, 0) if has_stopped else (self.rate, self.ticks + 1)
            if has_stopped:
                self._levels.clear()
            return
        if len(gains) < WINDOW or min(gains) <= self._noise or (self.keeper and self._keeper_has_stopped()):
            return
        counts = [level.blocks for level in levels if level.blocks is not None]
        has_more_blocks = not counts or all(after > before for before, after in zip(counts, counts[1:]))
        self.is_plain = has_more_blocks or _are_even(gains)
        if not self.is_plain and self._rises < 2 * WINDOW:
            return
        self.rate, self._floor = sorted(gains)[len(gains) // 2 - 1], levels[0].held
        peak_gains = [after.peak - before.peak for before, after in zip(levels[1:], levels[2:])]
        if _are_even(peak_gains):
            self._peak_factor = max(min(peak_gains) / self.rate, 1.0)
        self.fastest = max(self.fastest, round(self.rate * self._peak_factor))
        self.keeper = self._find_keeper() or self.keeper

    def _find_keeper(self) -> Keeper | None:
        first, second, last = self._kept
        growing = [
            (kept.holds_tensors, kept.is_list, line)
            for line, kept in last.items()
            if line in first and line in second and first[line].amount < second[line].amount < kept.amount
        ]
        if not growing:
            return None
        holds_tensors, is_list, line = max(growing)
        return Keeper(line, is_list) if holds_tensors or len(growing) == 1 else None

    def _keeper_has_stopped(self) -> bool:
        assert self.keeper
        amounts = [kept[self.keeper.line].amount for kept in self._kept if self.keeper.line in kept]
        return len(amounts) > 1 and amounts[-1] == amounts[-2]

    def skip(self, number: int, rounds: int) -> None:
        """Account for a jump over so many rounds of a level."""
        gain = self.rate
        starts = self._by_round.get(number, [])
        if number:
            gain = starts[-1] - starts[-2] if self.fastest and len(starts) > 1 else 0
        if gain <= self._noise:
            return
        self._skipped = gain * rounds
        if self._bound is not None:
            self._skipped = min(self._skipped, max(self._bound - self.hidden, 0))
        self.hidden += self._skipped
        for inner in range(1, number + 1):
            self._by_round[inner] = [start + self._skipped for start in self._by_round[inner][-2:]]


def _are_even(gains: list[int]) -> bool:
    return bool(gains) and min(gains) > 0 and max(gains) <= (1 + EVEN) * min(gains)
