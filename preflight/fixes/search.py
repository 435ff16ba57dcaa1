"""Searching the job's settings for the least invasive ones that fit."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from preflight.fixes.remedies import Ladder, Remedies, Remedy, gpu_remedies, host_remedies, shm_remedies
from preflight.fixes.writing import can_apply
from preflight.records.capacity import Capacity, gpu_capacity, host_capacity, shm_capacity
from preflight.records.context import Context
from preflight.records.estimate import Estimate
from preflight.records.result import Fix

Memory = Literal["host", "shm", "gpu"]

MOST_FIXES = 3
MARGIN = 0.96  # of the room: the formulas' median error is within the rest

_MOVES: dict[Memory, Remedies] = {"host": host_remedies, "shm": shm_remedies, "gpu": gpu_remedies}


class Fit(NamedTuple):
    estimate: Estimate
    room: Capacity

    @property
    def is_comfortable(self) -> bool:
        return self.estimate.sized_high <= self.room.free

    @property
    def is_likely(self) -> bool:
        return self.is_comfortable or self.estimate.expected <= self.room.free * MARGIN


Goal = Callable[[Fit], bool]


def fit_of(ctx: Context, memory: Memory) -> Fit | None:
    estimate: Estimate | None = getattr(ctx.estimates, memory)
    if memory == "gpu":
        tightest = gpu_capacity(ctx.job, ctx.machine) if ctx.job.uses_cuda else None
        room = tightest[1] if tightest else None
    else:
        room = (host_capacity if memory == "host" else shm_capacity)(ctx.job, ctx.machine)
    return Fit(estimate, room) if estimate and room else None


def fixes_that_fit(ctx: Context, memory: Memory) -> list[Fix]:
    """A few single changes if any is enough, and otherwise a combination. Each says its new peak."""
    now = fit_of(ctx, memory)
    if ctx.is_trial or now is None or now.is_comfortable:
        return []
    search = _Search(ctx, memory, now)
    goals: list[Goal] = [lambda fit: fit.is_comfortable]
    if not now.is_likely:
        goals.append(lambda fit: fit.is_likely)
    plans: list[list[Remedy]] = []
    for ladder in search.ladders:
        move = next(filter(None, (search.first_rung([], ladder, goal) for goal in goals)), None)
        if move and search.harms_nothing([move]):
            plans.append([move])
        if len(plans) == MOST_FIXES:
            break
    if all(plan[0].changes_results for plan in plans):
        gentle = [ladder for ladder in search.ladders if not ladder[0].changes_results]
        tiers = [gentle] if plans else [gentle, search.ladders]
        combined = (search.combine(ladders, goal) for ladders in tiers for goal in goals)
        plans = [*filter(None, [next(filter(None, combined), None)]), *plans]
    return [search.describe(plan) for plan in plans[:MOST_FIXES]]


class _Search:
    def __init__(self, ctx: Context, memory: Memory, now: Fit) -> None:
        self._ctx, self._memory, self._now = ctx, memory, now
        self._trials: dict[tuple[str, ...], Context] = {}
        self.ladders = [ladder for ladder in _MOVES[memory](ctx.job, ctx.machine) if ladder]

    def _trial(self, plan: Sequence[Remedy]) -> Context:
        name = tuple(move.text for move in plan)
        if name not in self._trials:
            self._trials[name] = self._ctx.what_if(_changes(plan))
        return self._trials[name]

    def _fit(self, plan: Sequence[Remedy]) -> Fit | None:
        """None where the user's framework cannot say it, or it only turns a known need into an unknown one."""
        if not plan:
            return self._now
        trial = self._trial(plan)
        fit = fit_of(trial, self._memory)
        if getattr(trial.estimates, self._memory) is None:  # all that we knew of has left this memory
            fit = Fit(Estimate.peak({"": []}, self._now.estimate.gaps), self._now.room)
        if fit is None or len(fit.estimate.gaps) > len(self._now.estimate.gaps):
            return None
        return fit if can_apply(_changes(plan), trial.job) else None

    def _meets(self, plan: Sequence[Remedy], goal: Goal) -> bool:
        fit = self._fit(plan)
        return fit is not None and goal(fit)

    def harms_nothing(self, plan: Sequence[Remedy]) -> bool:
        """No other memory that holds the job now stops holding it."""
        for memory in _MOVES:
            before, after = fit_of(self._ctx, memory), fit_of(self._trial(plan), memory)
            if memory != self._memory and after and not after.is_likely and (before is None or before.is_likely):
                return False
        return True

    def first_rung(self, plan: list[Remedy], ladder: Ladder, goal: Goal) -> Remedy | None:
        if not self._meets([*plan, ladder[-1]], goal):
            return next((move for move in ladder[:-1][:1] if self._meets([*plan, move], goal)), None)
        return ladder[bisect_left(ladder, True, hi=len(ladder) - 1, key=lambda move: self._meets([*plan, move], goal))]

    def combine(self, ladders: Sequence[Ladder], goal: Goal) -> list[Remedy] | None:
        """Takes every move until the job fits, then gives back each one that it can do without."""
        plan: list[Remedy] = []
        used: list[Ladder] = []
        for ladder in ladders:
            before, after = self._fit(plan), self._fit(longer := [*plan, ladder[-1]])
            if before and after and after.estimate.expected <= before.estimate.expected and self.harms_nothing(longer):
                plan, used = longer, [*used, ladder]
                if goal(after):
                    break
        else:
            return None
        for ladder in reversed(used):
            others = [move for move in plan if move is not ladder[-1]]
            if others and self._meets(others, goal) and self.harms_nothing(others):
                plan = others
            elif gentler := self.first_rung(others, ladder, goal):
                plan = [gentler if move is ladder[-1] else move for move in plan]
        return plan if self._meets(plan, goal) else None

    def describe(self, plan: Sequence[Remedy]) -> Fix:
        fit = self._fit(plan)
        assert fit is not None
        *firsts, last = (move.text for move in plan)
        text = f"{', '.join(firsts)}, and {last}" if firsts else last
        notes = [f"needs {fit.estimate.need_text}"] if fit.estimate.sized_high else []
        notes += [] if fit.is_comfortable else ["still tight"]
        notes += ["changes the results"] if any(move.changes_results for move in plan) else []
        return Fix(f"{text} ({'; '.join(notes)})" if notes else text, set=_changes(plan))


def _changes(plan: Sequence[Remedy]) -> dict[str, object]:
    return {key: value for move in plan for key, value in move.changes.items()}
