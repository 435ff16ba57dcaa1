"""Learning how a loop's counters and conditions move, and so how far it can jump before something new happens. Pure.

A tick is one pass through the loop: a step, or a batch of an evaluation. Level 0 counts in ticks. Level 1 counts in
rounds of those, which end when an iterator starts again, as an epoch does; and so on outwards.
"""

from __future__ import annotations

import math
from collections import Counter as Tally
from typing import Mapping, NamedTuple

from .conditions import Mark
from .counters import Counter
from .noise import Noise

TICKS_TO_LEARN = 3  # changes, of which the last two must be equal
MOST_VISITS = 3  # of a condition that is set again, as in `next_save += 1000`
MOST_MISSES = 2  # jumps that a condition did not follow


class Limit(NamedTuple):
    """How far one level can jump."""

    ticks: int  # in one of its rounds
    rounds: int | None  # None: nothing lies ahead


class _Stair(NamedTuple):
    """Something that rises only now and then, as `step // 400` does."""

    tick: int  # of its first rise
    period: int
    rise: float


class _Level:
    def __init__(self) -> None:
        self.values: dict[str, float] = {}  # at the start of its present round
        self.changes: dict[str, float] = {}  # over the last whole round
        self.rates: dict[str, float] = {}
        self.started_at: int | None = None
        self.ticks = 0  # in a round
        self.rounds_seen = 0


class Timeline:
    """One loop, with the loops around it."""

    def __init__(self, tick: int = 0, ticks_to_learn: int = TICKS_TO_LEARN) -> None:
        self.tick = tick  # with those that were skipped
        self.depth = 0  # the outermost level that the last tick ended a round of
        self.stops: set[int] = set()  # further ticks that must really run
        self.periods: set[int] = set()  # in ticks, of all that repeats
        self._ticks_to_learn = ticks_to_learn
        self._levels = [_Level()]
        self._counters: Mapping[str, Counter] = {}
        self._marks: Mapping[str, Mark] = {}
        # Whole epochs can be skipped from any step that follows an epoch's end without a jump.
        self._open_depth = 0
        self._marks_at_round_end: dict[str, Mark] = {}
        self._level_of: dict[str, int] = {}  # of each counter: the innermost at which it rises
        self._held: set[str] = set()  # counters that go round by themselves, and are never moved
        self._previous: dict[str, float] = {}  # each condition's latest value
        self._expected: dict[str, float] = {}  # how far the last jump should have moved each condition
        self._lost: set[str] = set()  # conditions that jumps do not move, and that were given up
        self._noise = Noise()
        self._stairs: dict[str, _Stair] = {}
        self._has_moved: set[str] = set()
        self._visits: Tally[str] = Tally()
        self._misses: Tally[str] = Tally()

    def observe(self, counters: Mapping[str, Counter], marks: Mapping[str, Mark]) -> None:
        """Take in one tick. `release` must follow, once any jump is made."""
        self.tick += 1
        self._counters, self._marks = counters, marks
        values: dict[str, float] = {name: counter.value for name, counter in counters.items()}
        self.depth = self._depth_of(values)
        values.update((name, mark.value) for name, mark in marks.items())
        if self.depth == len(self._levels):
            self._levels.append(_Level())
        if self.depth:
            self._open_depth = max(self._open_depth, self.depth)
            self._marks_at_round_end.update(marks)
        self._find_stairs(values)
        self._end_round(self.depth, values)
        for level in self._levels[: self.depth + 1]:
            level.values, level.started_at = values.copy(), self.tick
        for name, mark in marks.items():
            self._follow(name, mark)

    def release(self) -> None:
        """Let go of the script's objects."""
        self._counters = {}

    def _depth_of(self, values: Mapping[str, float]) -> int:
        """Tell the end of an epoch from a counter or a held iterator that only starts again."""
        before, rates = self._levels[0].values, self._levels[0].rates
        moved = {name: value - before[name] for name, value in values.items() if name in before}
        fallen = [name for name in moved if moved[name] < 0 and name in self._level_of and name not in self._held]
        if not fallen:
            return 0
        drivers = [name for name in moved if self._counters[name].drives_loop]
        loop_restarted = any(name in fallen for name in drivers)
        loop_went_on = any(name in rates and moved[name] > 0 for name in drivers) and not loop_restarted
        outer_loop_moved = any(name not in rates and moved[name] > 0 for name in drivers)
        iterators = [name for name in fallen if self._counters[name].is_iterator]
        if loop_went_on or not (iterators or (outer_loop_moved and rates.keys() & fallen)):
            self._held.update(fallen)
            return 0
        return 1 + max((self._level_of[name] for name in iterators), default=0)

    def _find_stairs(self, values: Mapping[str, float]) -> None:
        """What first moves just as a period ends is taken to do so in each. Epochs have their levels for that."""
        before, ticks = self._levels[0].values, self.tick - 1
        moved = {name for name, value in values.items() if before.get(name, value) != value} - self._has_moved
        self._has_moved |= moved
        period = next((one for one in (ticks, ticks - 1, ticks + 1) if one in self.periods and one > 2), None)
        if not period or self.depth or len(self._levels) > 1:
            return
        for name in moved:
            rise, mark = values[name] - before[name], self._marks.get(name)
            if mark and not mark.period and mark.value * rise < 0:
                turn = self.tick + math.ceil(-mark.value / rise) * period
                self.stops.update((turn - 1, turn, turn + 1))
            elif name in self._counters and self._counters[name].is_number and rise > 0:
                self._stairs[name] = _Stair(self.tick, period, rise)

    def _end_round(self, number: int, values: Mapping[str, float]) -> None:
        level = self._levels[number]
        if level.started_at is None:
            level.ticks = self.tick - 1
            return
        changes = {name: value - level.values[name] for name, value in values.items() if name in level.values}
        level.ticks, level.rounds_seen = self.tick - level.started_at, level.rounds_seen + 1
        self.periods.add(level.ticks)
        for name, change in changes.items():
            is_counter = name in self._counters
            if not is_counter:
                self._noise.observe(name, self._marks[name], change)
            elif change > 0:
                self._level_of.setdefault(name, number)
            is_repeated = math.isclose(change, level.changes.get(name, math.nan), rel_tol=1e-6)
            if name in self._noise.names or (not change and (is_repeated or number)):
                level.rates.pop(name, None)
            elif change and (change > 0 or not is_counter) and (is_repeated or self._is_plain(number, name, change)):
                level.rates[name] = change
        level.changes = changes

    def _is_plain(self, number: int, name: str, change: float) -> bool:
        """An epoch is dear, so one is enough for what counts epochs or steps, and for a condition."""
        if number == 0:
            return False
        return name in self._marks or change == 1 or name in self._levels[number - 1].rates

    def _follow(self, name: str, mark: Mark) -> None:
        """Note whether a condition has turned, and whether it follows the jumps."""
        before, expected = self._previous.get(name), self._expected.pop(name, 0)
        self._previous[name] = mark.value
        rate = self._levels[0].rates.get(name, 0)
        if before is None:
            self._stop_at_first_turn(mark)
        elif abs(expected) > 2 * abs(rate) and abs(mark.value - (before - expected)) <= 1.01 * abs(rate):
            self._misses[name] += 1
            if self._misses[name] >= MOST_MISSES:
                self._lost.add(name)
        elif not mark.period and _was_set_back(before, mark.value, rate):
            self._visits[name] += 1
        elif _has_turned(before, mark):
            is_forwards = any(level.rates.get(name, 0) * (mark.value - before) > 0 for level in self._levels)
            self._visits[name] += is_forwards
            if is_forwards and mark.period is None and self._visits[name] == 1:
                self._forget_visits_beside(name)
        for level in self._levels:
            if mark.period and level.rates.get(name, 0) > 0:
                self.periods.add(round(mark.period / level.rates[name] * level.ticks))

    def _forget_visits_beside(self, name: str) -> None:
        """In `step % 1000 == 0 and step > 5000`, the first half must be seen again once the second holds."""
        for other, mark in self._marks.items():
            is_same_line = mark.line == self._marks[name].line and other.rpartition(" ")[0] == name.rpartition(" ")[0]
            if mark.period and is_same_line:
                del self._visits[other]

    def _stop_at_first_turn(self, mark: Mark) -> None:
        """A function that runs only now and then never shows a rate. If it tests a counter, that one's serves."""
        if mark.period is None:
            return
        for name, rate in self._levels[0].rates.items():
            counter = self._counters.get(name)
            if counter and not counter.is_iterator and counter.value > 1 and abs(counter.value - mark.value) <= 1:
                turn = self.tick + math.ceil(-mark.value % mark.period / rate)
                self.stops.update((turn, turn + 1))
                self.periods.add(round(mark.period / rate))
                return

    def limits(self) -> list[Limit]:
        """Return how far each level can jump from here, up to the outermost whose round ended since the last jump."""
        levels = self._levels[: self._open_depth + 1]
        return [Limit(level.ticks, self._rounds(number)) for number, level in enumerate(levels)]

    def _marks_of(self, number: int) -> Mapping[str, Mark]:
        if not number:
            return self._marks
        return {**self._marks_at_round_end, **self._marks}

    @property
    def unreached(self) -> set[str]:
        """The conditions that were given up before they had ever turned."""
        return {name for name in self._lost - self._noise.names if not self._visits[name]}

    @property
    def is_outermost(self) -> bool:
        """Whether `limits` reaches to the outermost loop that has been seen."""
        return self._open_depth == len(self._levels) - 1

    def _rounds(self, number: int) -> int | None:
        level = self._levels[number]
        if level.rounds_seen < (1 if number else self._ticks_to_learn):
            return 0
        limits = [(stop - self.tick - 1) // level.ticks for stop in self.stops if stop > self.tick]
        for outer in self._levels[number + 1 : number + 2]:  # whatever ended its last round is to end this one
            if outer.started_at is not None and outer.started_at + outer.ticks > self.tick:
                limits.append((outer.started_at + outer.ticks - 2 - self.tick) // level.ticks)
        for name, counter in self._counters.items():
            if counter.room is None or name in self._held:
                continue
            if name in level.rates:
                limits.append(int(counter.room // level.rates[name]))
            elif counter.is_iterator and level.changes.get(name, 0) > 0:  # it moves unevenly, so it cannot be followed
                limits.append(0)
        for name, mark in self._marks_of(number).items():
            if (
                name in level.rates
                and name not in self._lost
                and (rounds := self._before(name, mark, level)) is not None
            ):
                limits.append(rounds)
        return max(min(limits), 0) if limits else None

    def _before(self, name: str, mark: Mark, level: _Level) -> int | None:
        """Return the rounds that may pass before this condition's next turn, or None if it has had its visit."""
        rate = level.rates[name]
        if mark.period:
            if self._visits[name] or rate < 0 or (rate >= mark.period > 0 and name not in self._levels[0].rates):
                return None
            distance = -mark.value % mark.period
        elif self._visits[name] >= (1 if self._starts_again(name) else MOST_VISITS) or mark.value * rate > 0:
            return None
        else:
            distance = -mark.value
        return math.ceil(distance / rate - 1e-6) - 1

    def _starts_again(self, name: str) -> bool:
        """Say whether a condition is about the place within an epoch."""
        return len(self._levels) > 1 and name not in self._levels[1].rates

    def jump(self, number: int, rounds: int) -> int:
        """Move every counter on by so many rounds of a level, and return the ticks that this skips."""
        level, marks = self._levels[number], self._marks_of(number)
        self._open_depth, self._marks_at_round_end = 0, {}
        moved = {name: rate * rounds for name, rate in level.rates.items() if name not in self._held}
        for name, amount in moved.items():
            if name in self._counters:
                self._counters[name].advance(int(amount))
            elif name in marks:
                self._previous[name] += amount
                self._expected[name] = amount
        skipped = rounds * level.ticks
        for name, stair in self._stairs.items():
            rises = (self.tick + skipped - stair.tick) // stair.period - (self.tick - stair.tick) // stair.period
            if name in self._counters and name not in moved:
                self._counters[name].advance(int(rises * stair.rise))
        # What changed at both ends of a jump, such as the step of the next save, need not have changed in between.
        level.changes = {name: change for name, change in level.changes.items() if not change or name in level.rates}
        self.tick += skipped
        for inner in self._levels[: number + 1]:
            inner.started_at = (inner.started_at or 0) + skipped
            for name in moved.keys() & inner.values.keys():
                inner.values[name] += moved[name]
        return skipped

    def horizon(self) -> int:
        """Return roughly how many ticks the run may have left."""
        ahead = [0.0]
        for level in self._levels:
            for name, rate in level.rates.items():
                if name in self._counters:
                    ahead.append((self._counters[name].room or 0) / rate * level.ticks)
                elif name in self._marks and not self._marks[name].period:
                    ahead.append(-self._marks[name].value / rate * level.ticks)
        round_ticks = self._levels[-1].ticks if len(self._levels) > 1 else self.tick + max(ahead)
        for name, counter in self._counters.items():
            if counter.drives_loop and name not in self._levels[0].rates:
                ahead.append(((counter.room or 0) + 1) * round_ticks)
        return round(max(ahead))


def _has_turned(before: float, mark: Mark) -> bool:
    if mark.period:
        return math.ceil(before / mark.period) * mark.period < mark.value
    return before <= 0 < mark.value or mark.value < 0 <= before


def _was_set_back(before: float, value: float, rate: float) -> bool:
    """After `if count >= 200: count = 0`, the condition is never seen to hold. It was due, and has fallen back."""
    return bool(rate) and -1 <= before / rate <= 0 and (value - before) / rate < -1
