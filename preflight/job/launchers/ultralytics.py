"""`yolo [TASK] train KEY=VALUE ...`, whose words are its whole config."""

from collections.abc import Sequence

from preflight.job.launchers.draft import Launch
from preflight.job.scope import Scope
from preflight.records.reading import Reading


def read(words: Sequence[str], scope: Scope) -> Launch:
    return Launch(Reading(foreign=True), ("yolo", *words), uses_python=False)
