"""Making a machine safe to hand to others.

The probes keep no process's arguments and only listed variables. That leaves the variables that a job adds, and
`.wslconfig`, which is kept as text.
"""

import re
from dataclasses import replace

from preflight.machine.environment import shown_variables
from preflight.records.machine import Machine
from preflight.records.spelling import nearest

_NUMERIC_KEYS = ("memory", "swap", "processors", "defaultvhdsize", "swiotlb")
_HEADER = r"\[[ \t]*[A-Za-z][A-Za-z0-9]{0,15}[ \t]*(?:\]|$)"
_AMOUNT = r"[ \t=:\"']*[+-]?(?:0[xX][0-9a-fA-F]{1,7}|[0-9][0-9.,]{0,19}[ \t]*(?:[KMGTkmgt][iI]?[Bb]?|B)?)(?!\w)"


def without_secrets(machine: Machine) -> Machine:
    """Return the machine as it may be printed or written."""
    if machine.env:
        machine = replace(machine, env=shown_variables(machine.env))
    if not machine.wsl or not machine.wsl.config:
        return machine
    config = "\n".join(map(_masked, machine.wsl.config.split("\n")))
    return replace(machine, wsl=replace(machine.wsl, config=config))


def _masked(line: str) -> str:
    """Sections, keys and sizes stay. Every other word becomes `x`, between the marks that decide how WSL reads it."""
    start = re.match(rf"[\s\ufeff]*(?:{_HEADER}|([A-Za-z][A-Za-z0-9]*))?", line)
    assert start
    kept, word = start.end(), start[1]
    if word and nearest(word.lower(), _NUMERIC_KEYS, cutoff=0.75):
        amount = re.match(_AMOUNT, line[kept:])
        kept += amount.end() if amount else 0
    elif word and not re.match(r"[ \t]*=[^=]", line[kept:]):  # not a key: it may be a pasted token
        kept = start.start(1)
    return line[:kept] + re.sub(r"(?:(?<=\\)([bnt])\w*|\w+)", lambda match: match[1] or "x", line[kept:])
