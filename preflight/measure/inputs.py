"""Gathering what a run's processes read and wrote."""

from typing import TypeVar

from preflight.inputs import secrets
from preflight.measurements.fingerprint import Inputs
from preflight.runner import events
from preflight.runner.supervisor import RunResult

_Event = TypeVar("_Event")


def inputs_of(run: RunResult) -> Inputs:
    """Return the inputs of the launcher, of both ranks that ran, and of their workers."""

    def sent(kind: type[_Event]) -> list[_Event]:
        return run.stats.second.all(kind) + run.stats.all(kind)

    def paths(kind: str) -> set[str]:
        return {read.path for read in sent(events.PathRead) if read.kind == kind}

    variables = sent(events.VariableRead)
    secrets.learn_variables({read.name: read.value for read in variables})  # a job script or .env may have set them
    libraries = run.stats.last(events.LibrariesImported)
    return Inputs(
        modules=paths("module"),
        files=run.files_read | paths("file"),
        folders=paths("folder"),
        written={write.path for write in sent(events.PathWritten)},
        own_variables={read.name: read.value for read in variables if read.by_user},
        library_variables={read.name: read.value for read in variables if not read.by_user},
        libraries=libraries.versions if libraries else {},
    )
