"""Laying one source of a job over another."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from preflight.records.keys import KEYS
from preflight.records.settings import Setting
from preflight.records.spec import JobSpec

_ASSUMED = ("framework", "default")
_BATCH_KEYS = ("train.batch_size", "train.global_batch_size")


def merge(*specs: JobSpec) -> JobSpec:
    """Return one spec in which later ones win. A default, or the script, never replaces what a user wrote."""
    return reduce(_merge_two, specs, JobSpec())


def merge_settings(earlier: Mapping[str, Setting], later: Mapping[str, Setting]) -> dict[str, Setting]:
    """Return the settings of both, as `merge` chooses between them."""
    merged = dict(earlier)
    _cancel_variables(merged, later)
    for key, setting in later.items():
        if key in merged and KEYS[key].adds_up:
            merged[key] = _added(merged[key], setting)
        elif key not in merged or _outranks(setting, merged[key]):
            merged[key] = setting
    for key, other in (_BATCH_KEYS, _BATCH_KEYS[::-1]):  # a later batch size replaces either way of giving one
        if key in later and other not in later and other in merged and _outranks(later[key], merged[other]):
            del merged[other]
    return merged


def _cancel_variables(merged: dict[str, Setting], later: Mapping[str, Setting]) -> None:
    """Setting a variable cancels an earlier removal of it, and the other way round."""
    if (removed := merged.get("launch.unset")) and "launch.env" in later:
        names = tuple(name for name in removed.value if name not in later["launch.env"].value)
        merged["launch.unset"] = removed._replace(value=names)
    if (assigned := merged.get("launch.env")) and "launch.unset" in later:
        variables = {name: text for name, text in assigned.value.items() if name not in later["launch.unset"].value}
        merged["launch.env"] = assigned._replace(value=variables)


def _added(old: Setting, new: Setting) -> Setting:
    """Return both values as one, which is a guess if either is."""
    if old.origin == "guessed" and old.value:
        new = new._replace(origin="guessed")
    if isinstance(new.value, Mapping):
        return new._replace(value={**old.value, **new.value})
    return new._replace(value=tuple(dict.fromkeys((*old.value, *new.value))))


def _outranks(new: Setting, old: Setting) -> bool:
    if new.origin == "default":
        return old.origin == "default"
    if new.origin == "framework" or (new.source.kind == "script" and old.source.kind != "script"):
        return old.origin in _ASSUMED
    return True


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
        exported={**earlier.exported, **later.exported},
        python_wrapper=later.python_wrapper or earlier.python_wrapper,
        unseen=later.unseen or earlier.unseen,
        library_uses=tuple(dict.fromkeys(earlier.library_uses + later.library_uses)),
        scheduler=later.scheduler or earlier.scheduler,
        is_submitted=earlier.is_submitted or later.is_submitted,
        allocation=later.allocation or earlier.allocation,
        launch_count=max(earlier.launch_count, later.launch_count),
        other_launches=_other_launches(earlier, later),
        measured=later.measured or earlier.measured,
        local_rank=earlier.local_rank if later.local_rank is None else later.local_rank,
    )


def _other_launches(earlier: JobSpec, later: JobSpec) -> tuple[JobSpec, ...]:
    """What is laid over or under a job script applies to each of its launches. A later launch replaces them all."""
    if later.other_launches:
        return tuple(_merge_two(replace(earlier, other_launches=()), other) for other in later.other_launches)
    if "launch.script" in later.settings:
        return ()
    return tuple(_merge_two(other, later) for other in earlier.other_launches)
