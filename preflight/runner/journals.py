"""Comparing the collectives that the two watched ranks entered."""

import json
import os
from collections import defaultdict
from contextlib import suppress
from itertools import zip_longest

from preflight.records.measurement import Collective, Mismatch
from preflight.runner.agent.observers.journal import END, JOINED, STOP, file_name

Entry = tuple[str, str, str | None]  # the kind, the group and the user's line

_SAME_AS = {"all_reduce of one number": "barrier"}  # NCCL cannot tell them apart
_MAY_RETURN_ALONE = ("broadcast", "scatter", "reduce", "gather", "DDP's broadcast of buffers")


def read(folder: str) -> tuple[list[Entry], list[Entry]]:
    """Return the journals of both ranks."""
    journals: tuple[list[Entry], list[Entry]] = ([], [])
    for slot, entries in enumerate(journals):
        with suppress(FileNotFoundError), open(os.path.join(folder, file_name(slot)), encoding="utf-8") as file:
            entries += [tuple(json.loads(line)) for line in file if line.endswith("\n")]
    return journals


def compare(first: list[Entry], second: list[Entry], have_ended_well: bool) -> tuple[int, Mismatch | None]:
    """Return how many collectives agree, and the first that does not."""
    (ours, we_ended), (theirs, they_ended) = _by_group(first), _by_group(second)
    agreed = 0
    for group in ours | theirs:
        for one, other in zip_longest(ours[group], theirs[group]):
            if one and other:
                if _SAME_AS.get(one.kind, one.kind) != _SAME_AS.get(other.kind, other.kind):
                    return agreed, Mismatch(one, other)
                agreed += 1
            elif (one or other).kind not in _MAY_RETURN_ALONE and have_ended_well and (they_ended if one else we_ended):
                return agreed, Mismatch(one, other)
    return agreed, None


def went_on_apart(entries: list[Entry]) -> bool:
    """Say whether a rank entered further collectives once it could no longer be compared with the other."""
    kinds = [kind for kind, _, _ in entries if kind != END]
    return STOP in kinds[:-1] and JOINED not in kinds


def _by_group(entries: list[Entry]) -> tuple[defaultdict[str, list[Collective]], bool]:
    """Return each group's collectives, and whether the script then ended."""
    groups: defaultdict[str, list[Collective]] = defaultdict(list)
    for kind, group, line in entries:
        if kind in (END, STOP, JOINED):
            return groups, kind == END
        groups[group].append(Collective(kind, line))
    return groups, False
