"""The mount table."""

import re
from typing import NamedTuple

from preflight.machine.system_files import read
from preflight.machine.target import Target


class Mount(NamedTuple):
    """A line of /proc/self/mountinfo."""

    root: str  # the folder of the file system that is shown
    point: str
    kind: str
    options: str


def read_mounts(target: Target) -> list[Mount]:
    """In the kernel's order: a later mount hides an earlier one at the same point."""
    mounts = []
    for line in read(target.path("/proc/self/mountinfo")).split("\n"):
        where, _, what = line.partition(" - ")
        place, system = where.split(" "), what.split(" ")
        if len(place) >= 5 and len(system) >= 3:
            mounts.append(Mount(_unescaped(place[3]), _unescaped(place[4]), system[0], _unescaped(system[2])))
    return mounts


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), field) if "\\" in field else field
