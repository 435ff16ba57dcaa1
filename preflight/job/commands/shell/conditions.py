"""`test`, `[` and `[[`. None stands for a result that only the run can know."""

import re
from collections.abc import Sequence

from preflight.job.commands.shell.arithmetic import calculate
from preflight.job.commands.shell.expansion import matches

MAX_WORDS = 60

_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def negated(status: bool | None) -> bool | None:
    """Return the status of `! command`."""
    return None if status is None else not status


def holds(words: Sequence[str], takes_patterns: bool) -> bool | None:
    """Return the result of a test. `takes_patterns` is for `[[`."""
    if len(words) > MAX_WORDS or "(" in words:
        return None
    for signs, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if at := next((at for at, word in enumerate(words) if at and word in signs), 0):
            sides = {holds(words[:at], takes_patterns), holds(words[at + 1 :], takes_patterns)}
            return decisive if decisive in sides else None if None in sides else not decisive
    if any("$" in word for word in words):
        return None
    match words:
        case ["!", _, *_]:
            return negated(holds(words[1:], takes_patterns))
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            same = matches(left, right) if takes_patterns else left == right
            return negated(same) if sign == "!=" else same
        case [left, sign, right] if sign in _COMPARISONS and re.fullmatch(r"-?\d+ -?\d+", f"{left} {right}"):
            result = calculate(f"{left} {_COMPARISONS[sign]} {right}", lambda name: None)
            return None if result is None else bool(result)
    return None
