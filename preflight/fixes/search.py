"""Searching the job's settings for the least invasive ones that fit."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from preflight.fixes.remedies import REMEDIES, Cost, Remedy, Steps
from preflight.fixes.writing import can_apply
from preflight.records.capacity import MEMORY_KINDS, Capacity, MemoryKind
from preflight.records.context import Context
from preflight.records.estimate import Estimate
from preflight.records.result import Fix
from preflight.records.units import GiB, size_text

MOST_FIXES = 3
MARGIN = 0.96  # of the capacity: the formulas' median error is within the rest
MORE_NODES = (2, 4, 8, 16, 32, 64)  # as factors
MUCH_MORE = 1.25

# The keys that move something from one memory to another.
_MOVING_KEYS = ("train.offload", "train.activation_offload", "train.eval_keeps_logits", "generation.", "dataset.cache")
_PLACES = {"host": "of RAM", "shm": "of /dev/shm", "gpu": "on each GPU"}


class Fit(NamedTuple):
    """A need beside the memory that is to hold it."""

    estimate: Estimate
    capacity: Capacity

    @property
    def is_comfortable(self) -> bool:
        """Whether even the upper bound fits."""
        return self.estimate.sized_high <= self.capacity.free

    @property
    def is_likely(self) -> bool:
        """Whether the expected peak fits."""
        return self.is_comfortable or self.estimate.expected <= self.capacity.free * MARGIN


Goal = Callable[[Fit], bool]


def _is_comfortable(fit: Fit) -> bool:
    return fit.is_comfortable


def _is_likely(fit: Fit) -> bool:
    return fit.is_likely


def _fit_of(ctx: Context, kind: MemoryKind) -> Fit | None:
    estimate, capacity = getattr(ctx.estimates, kind), ctx.capacity(kind)
    return Fit(estimate, capacity) if estimate and capacity else None


def fixes_that_fit(ctx: Context, kind: MemoryKind) -> list[Fix]:
    """Find a few changes of job keys after which `host`, `shm` or `gpu` memory holds the job.

    The ordinary ones come first, even if it takes several of them where one costly change would do.
    """
    now = _fit_of(ctx, kind)
    if ctx.is_trial or now is None or now.is_comfortable:
        return []
    search = _Search(ctx, kind, now)
    goals: list[Goal] = [_is_comfortable] if now.is_likely else [_is_comfortable, _is_likely]
    found = search.single_changes(goals)
    cheapest = min((_cost(remedies) for remedies in found), default=max(Cost) + 1)
    for cost in Cost:
        if cost < cheapest and (combined := search.combination(cost, goals)):
            found.append(combined)
            break
    found.sort(key=_cost)
    fixes = [search.describe(remedies) for remedies in found[:MOST_FIXES]]
    if kind == "gpu" and not now.is_likely and not (found and _cost(found[0]) == Cost.NONE):
        fixes = _with_more_gpus(ctx, fixes)
    return fixes


def ordinary_changes(ctx: Context, kind: MemoryKind) -> list[Remedy] | None:
    """Find changes that cost neither speed nor results, and after which `high` fits. None if there are none."""
    now = _fit_of(ctx, kind)
    if now is None:
        return None
    if now.is_comfortable:
        return []
    return _Search(ctx, kind, now).combination(Cost.NONE, [_is_comfortable])


def changes_of(remedies: Sequence[Remedy]) -> dict[str, Any]:
    """Return all the job keys that these remedies set."""
    return {key: value for remedy in remedies for key, value in remedy.changes.items()}


def in_words(remedies: Sequence[Remedy]) -> str:
    """Return them as one sentence."""
    *firsts, last = (remedy.text for remedy in remedies)
    return f"{', '.join(firsts)}, and {last}" if firsts else last


def _cost(remedies: Sequence[Remedy]) -> Cost:
    return max(remedy.cost for remedy in remedies)


def _with_more_gpus(ctx: Context, costly: list[Fix]) -> list[Fix]:
    """Add the number of GPUs that would hold the job: first if they are here, and last, as advice, if not."""
    job, present = ctx.job, len(ctx.machine.visible_gpus or ())
    if not can_apply(["launch.nproc"], ctx.sketch({"launch.nproc": job.launch.nproc * 2}).job):
        return costly
    if present > job.launch.nproc and job.launch.launcher != "none":
        all_here = Remedy(f"use all {present} GPUs", {"launch.nproc": present}, Cost.RESULTS)
        if (further := ordinary_changes(ctx.sketch(all_here.changes, "gpu"), "gpu")) is not None:
            remedies = [all_here, *further]
            return [Fix(f"{in_words(remedies)} (a larger global batch)", set=changes_of(remedies)), *costly]

    @cache
    def changes_with(factor: int) -> list[Remedy] | None:
        return ordinary_changes(ctx.sketch({"launch.nnodes": job.launch.nnodes * factor}, "gpu"), "gpu")

    at = bisect_left(MORE_NODES, True, key=lambda factor: changes_with(factor) is not None)
    if at == len(MORE_NODES):
        return costly
    more = Remedy(f"use {job.world_size * MORE_NODES[at]} such GPUs", {})
    return [*costly, Fix(in_words([more, *(changes_with(MORE_NODES[at]) or [])]))]


class _Search:
    """Tries remedies on one memory, and each combination of them only once."""

    def __init__(self, ctx: Context, kind: MemoryKind, now: Fit) -> None:
        self._ctx, self._kind, self._now = ctx, kind, now
        self._fits: dict[tuple[str, ...], Fit | None] = {(): now}
        self._options = [steps for steps in REMEDIES[kind](ctx.job, ctx.machine) if steps]

    def single_changes(self, goals: Sequence[Goal]) -> list[list[Remedy]]:
        """Find the first few remedies that are enough on their own."""
        found: list[list[Remedy]] = []
        for steps in self._options:
            for goal in goals:
                if remedy := self._smallest_step([], steps, goal):
                    if self._harms_nothing([remedy]):
                        found.append([remedy])
                    break
            if len(found) == MOST_FIXES:
                break
        return found

    def combination(self, most: Cost, goals: Sequence[Goal]) -> list[Remedy] | None:
        """Find remedies of at most this cost that are enough together."""
        options = [steps for steps in self._options if steps[0].cost <= most]
        for goal in goals:
            if remedies := self._combine(options, goal):
                return remedies
        return None

    def describe(self, remedies: Sequence[Remedy]) -> Fix:
        """Make a fix that says the new peak."""
        fit = self._fit(remedies)
        assert fit is not None
        estimate = fit.estimate
        if estimate.gaps:  # only then is `low` said, which a sketch does not give
            estimate = getattr(self._ctx.what_if(changes_of(remedies)).estimates, self._kind) or estimate
        notes = []
        if estimate.sized_high:
            notes.append(", and ".join([f"needs {estimate.need_text}", *self._other_needs(remedies)]))
        notes += [remedy.note for remedy in remedies if remedy.note]
        if not fit.is_comfortable:
            notes.append("still tight")
        if _cost(remedies) == Cost.RESULTS:
            notes.append("changes the results")
        text = in_words(remedies)
        return Fix(f"{text} ({'; '.join(notes)})" if notes else text, set=changes_of(remedies))

    def _other_needs(self, remedies: Sequence[Remedy]) -> list[str]:
        """Name the other memories that the remedies take much more of."""
        others = [kind for kind in MEMORY_KINDS if kind != self._kind]
        if not any(key.startswith(_MOVING_KEYS) for key in changes_of(remedies)):
            return []
        trial, needs = self._ctx.sketch(changes_of(remedies), *others), []
        for kind in others:
            before, after = getattr(self._ctx.estimates, kind), getattr(trial.estimates, kind)
            if after and after.expected > MUCH_MORE * (before.expected if before else 0) + GiB:
                needs.append(f"{size_text(after.expected)} {_PLACES[kind]}")
        return needs

    def _fit(self, remedies: Sequence[Remedy]) -> Fit | None:
        name = tuple(remedy.text for remedy in remedies)
        if name not in self._fits:
            self._fits[name] = self._try(changes_of(remedies))
        return self._fits[name]

    def _try(self, changes: dict[str, Any]) -> Fit | None:
        """None where the user's framework cannot say it, or it only turns a known need into an unknown one."""
        trial = self._ctx.sketch(changes, self._kind)
        fit = _fit_of(trial, self._kind)
        if getattr(trial.estimates, self._kind) is None:  # all that we knew of has left this memory
            fit = Fit(Estimate.peak({"": []}, self._now.estimate.gaps), self._now.capacity)
        if fit is None or len(fit.estimate.gaps) > len(self._now.estimate.gaps):
            return None
        return fit if can_apply(changes, trial.job) else None

    def _meets(self, remedies: Sequence[Remedy], goal: Goal) -> bool:
        fit = self._fit(remedies)
        return fit is not None and goal(fit)

    def _harms_nothing(self, remedies: Sequence[Remedy]) -> bool:
        """No other memory that holds the job now stops holding it."""
        others = [kind for kind in MEMORY_KINDS if kind != self._kind and self._ctx.capacity(kind)]
        if not others:
            return True
        trial = self._ctx.sketch(changes_of(remedies), *others)
        for kind in others:
            before, after = _fit_of(self._ctx, kind), _fit_of(trial, kind)
            if after and not after.is_likely and (before is None or before.is_likely):
                return False
        return True

    def _smallest_step(self, taken: list[Remedy], steps: Steps, goal: Goal) -> Remedy | None:
        def is_enough(remedy: Remedy) -> bool:
            return self._meets([*taken, remedy], goal)

        if is_enough(steps[-1]):
            return steps[bisect_left(steps, True, hi=len(steps) - 1, key=is_enough)]
        # The framework may have no words for the last step.
        return steps[0] if self._fit([*taken, steps[-1]]) is None and is_enough(steps[0]) else None

    def _combine(self, options: Sequence[Steps], goal: Goal) -> list[Remedy] | None:
        """Take the last step of each kind until the job fits, then give back all that it can do without."""
        taken: list[Remedy] = []
        used: list[Steps] = []
        for steps in options:
            longer = [*taken, steps[-1]]
            before, after = self._fit(taken), self._fit(longer)
            if not before or not after or after.estimate.expected > before.estimate.expected:
                continue
            if steps[-1].cost == Cost.NONE or self._harms_nothing(longer):
                taken, used = longer, [*used, steps]
                if goal(after):
                    taken = self._pared_down(taken, used, goal)
                    return taken if self._meets(taken, goal) and self._harms_nothing(taken) else None
        return None

    def _pared_down(self, taken: list[Remedy], used: Sequence[Steps], goal: Goal) -> list[Remedy]:
        """Drop each remedy that the others can do without, then take no larger step of the rest than is needed."""
        for steps in reversed(used):
            others = [remedy for remedy in taken if remedy is not steps[-1]]
            if others and self._meets(others, goal):
                taken = others
        for steps in reversed(used):
            others = [remedy for remedy in taken if remedy is not steps[-1]]
            if len(others) < len(taken) and (gentler := self._smallest_step(others, steps, goal)):
                taken = [gentler if remedy is steps[-1] else remedy for remedy in taken]
        return taken
