"""Laying one source of a job over another."""

from collections.abc import Mapping
from functools import reduce

from preflight.records.spec import JobSpec, Setting

_ASSUMED = ("framework", "default")
_BATCH_KEYS = ("train.batch_size", "train.global_batch_size")


def merge(*specs: JobSpec) -> JobSpec:
    """Later ones win, but a default never replaces what a user wrote."""
    return reduce(_merge_two, specs, JobSpec())


def merge_settings(earlier: Mapping[str, Setting], later: Mapping[str, Setting]) -> dict[str, Setting]:
    merged = dict(earlier)
    for key, setting in later.items():
        old = merged.get(key)
        if old and key == "launch.env":
            merged[key] = setting._replace(value={**old.value, **setting.value})
        elif old and key == "ignore":
            merged[key] = setting._replace(value=(*old.value, *setting.value))
        elif not old or _outranks(setting, old):
            merged[key] = setting
    for key, other in (_BATCH_KEYS, _BATCH_KEYS[::-1]):  # a later batch size replaces either way of giving one
        if key in later and other not in later and other in merged and _outranks(later[key], merged[other]):
            del merged[other]
    return merged


def _outranks(new: Setting, old: Setting) -> bool:
    if new.origin == "default":
        return old.origin == "default"
    return new.origin != "framework" or old.origin in _ASSUMED


def _merge_two(earlier: JobSpec, later: JobSpec) -> JobSpec:
    settings = merge_settings(earlier.settings, later.settings)
    # A line for the earlier source would have no effect on a key that the later one sets.
    overridden = {key for key, setting in later.settings.items() if settings.get(key) is setting}
    spellings = {key: spelling for key, spelling in later.spellings.items() if key in overridden}
    return JobSpec(
        settings=settings,
        sources=tuple(dict.fromkeys(earlier.sources + later.sources)),
        folders=tuple(dict.fromkeys(later.folders + earlier.folders)),
        spellings={**later.spellings, **earlier.spellings, **spellings},
        rules=earlier.rules + later.rules,
        notes=tuple(dict.fromkeys(earlier.notes + later.notes)),
        unmodelled=tuple(dict.fromkeys(earlier.unmodelled + later.unmodelled)),
        script=later.script or earlier.script,
        python=later.python or earlier.python,
        python_wrapper=later.python_wrapper or earlier.python_wrapper,
        scheduler=later.scheduler or earlier.scheduler,
        is_submitted=earlier.is_submitted or later.is_submitted,
        local_rank=earlier.local_rank if later.local_rank is None else later.local_rank,
    )
