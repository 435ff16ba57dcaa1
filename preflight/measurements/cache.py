"""A measurement in the cache, with what is needed to know its job again."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from preflight.inputs.files import locate
from preflight.inputs.secrets import redacted_data
from preflight.measurements.file import measurement_data, read_measurement
from preflight.measurements.fingerprint import command_digest, digest, directory_digest
from preflight.records.errors import InputError
from preflight.records.measurement import Measurement
from preflight.records.request import Request
from preflight.records.source import Source
from preflight.records.spec import JobSpec

SOURCE = Source("measurement", "the remembered measurement")


class CacheEntry(NamedTuple):
    """One file of the cache."""

    measurement: Measurement
    directory: str
    script: str | None  # its real path
    files: list[str]  # the real paths of the configs and scripts that describe the job

    @classmethod
    def of(cls, request: Request, spec: JobSpec, measurement: Measurement) -> "CacheEntry":
        """Describe the job that has just been measured."""
        configs = [path for path in measurement.fingerprint.digests if not path.endswith(".py")]
        files = _files_of(request, spec) | set(map(os.path.realpath, configs))
        return cls(measurement, os.getcwd(), _script_of(spec), sorted(files))

    @classmethod
    def from_json(cls, text: str) -> "CacheEntry":
        """Read an entry. Raises InputError, KeyError, TypeError or ValueError for one of a later release."""
        values = json.loads(text)
        measurement = read_measurement(values["measurement"], SOURCE)
        if "stamps" in values:
            measurement = _with_fingerprint_of_schema_1(measurement, values)
        return cls(measurement, values["directory"], values["script"], values["files"])

    def as_json(self) -> str:
        """Return the text that `from_json` reads."""
        return json.dumps(redacted_data({**self._asdict(), "measurement": measurement_data(self.measurement)}))

    @property
    def identity(self) -> str:
        """A name that a later measurement shares if it supersedes this one."""
        taken = self.measurement.fingerprint
        is_finished = self.measurement.outcome.finished
        return digest([taken.whole_command, self.files, taken.card, taken.given_settings, taken.variables, is_finished])

    def is_of(self, request: Request, spec: JobSpec) -> bool:
        """Say whether it measured this job, whatever has changed since."""
        if self.directory != os.getcwd():
            return False
        if self.script and (script := _script_of(spec)):
            return script == self.script
        taken = self.measurement.fingerprint
        if request.command and digest(request.command) == taken.whole_command:
            return True
        if request.command and taken.command and command_digest(request.command) == taken.command:
            return True
        return not _files_of(request, spec).isdisjoint(self.files)


def measurements_of(texts: Iterable[str], request: Request, spec: JobSpec) -> list[Measurement]:
    """Return this job's measurements among the cache's entries, in their order."""
    found = []
    for text in texts:
        with suppress(InputError, KeyError, TypeError, ValueError):
            entry = CacheEntry.from_json(text)
            if entry.is_of(request, spec):
                found.append(entry.measurement)
    return found


def _with_fingerprint_of_schema_1(measurement: Measurement, entry: dict[str, Any]) -> Measurement:
    """Under that schema, the entry held the part of the fingerprint that a job file lacked."""
    fingerprint = replace(
        measurement.fingerprint,
        whole_command=entry["command"],
        directory=directory_digest(),
        stamps={**entry["stamps"], **entry["data"]},
        variables={name: (value,) for name, value in entry["variables"].items()},
    )
    return replace(measurement, fingerprint=fingerprint)


def _script_of(spec: JobSpec) -> str | None:
    script = spec.value("launch.script")
    return os.path.realpath(locate(script, spec.folders) or script) if script else None


def _files_of(request: Request, spec: JobSpec) -> set[str]:
    paths = [*request.configs, *(source.file for source in spec.sources), _script_of(spec)]
    return {os.path.realpath(path) for path in paths if path}
