"""`yolo [TASK] train KEY=VALUE ...`, whose words are its whole config."""

from collections.abc import Sequence

from preflight.job.commands.launchers.builder import Launch
from preflight.job.scope import Scope
from preflight.records.spec import JobSpec


def read(words: Sequence[str], scope: Scope) -> Launch:
    return Launch(JobSpec(), ("yolo", *words), uses_python=False)
