"""Projecting what the saves that really happened leave on the disk over the whole run."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from preflight.records.measurement import Rehearsal
from preflight.runner.saves import Save


def with_saves(rehearsal: Rehearsal, saves: Sequence[Save], steps: int) -> Rehearsal:
    """Add the size and the place of the saves, and the most that they keep in a run of so many steps."""
    sizes = {path: size for save in saves for path, size in save.written.items()}
    if not sizes:
        return rehearsal
    checkpoints = [sum(save.written.values()) for save in saves if save.is_checkpoint]
    skipped = sum(_skipped_bytes(series, saves, steps) for series in _series(saves).values())
    kept = max(sum(save.kept.values()) for save in saves) + skipped
    if len(checkpoints) > 1 and not skipped:  # the old one goes only when the new one is whole
        kept += max(checkpoints)
    folder = os.path.dirname(max(sizes, key=sizes.__getitem__))
    if not os.path.relpath(folder).startswith(".."):
        folder = os.path.relpath(folder)
    return replace(rehearsal, save_bytes=max(checkpoints, default=0), kept_bytes=kept, save_folder=folder)


def _family(path: str) -> str:
    return re.sub(r"[\d.]*\d", "#", path)


def _by_family(files: Mapping[str, int]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for path, size in files.items():
        sizes[_family(path)] += size
    return sizes


def _series(saves: Sequence[Save]) -> dict[str, list[tuple[int, int]]]:
    """Return, for files whose names differ only in numbers, each step that wrote one and all that they then took."""
    series = defaultdict(list)
    for save in saves:
        kept = _by_family(save.kept)
        for family in _by_family(save.written):
            series[family].append((save.step, kept[family]))
    return series


def _skipped_bytes(series: list[tuple[int, int]], saves: Sequence[Save], steps: int) -> int:
    """A family is bounded if it once stopped growing, or was left out of a save when due. Others go on as they did."""
    gains = [after[1] - before[1] for before, after in pairwise(series)]
    period = min((after[0] - before[0] for before, after in pairwise(series)), default=0)
    if not gains or not period:
        return 0
    last = series[-1][0]
    if any(save.step > last and (save.step - last) % period == 0 for save in saves[:-1]):  # the run's last is its own
        return 0
    return max(min(gains), 0) * max((steps - series[0][0]) // period + 1 - len(series), 0)
