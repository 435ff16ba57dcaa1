"""A kept measurement, with what is needed to know its job again."""

import hashlib
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import KW_ONLY, replace

from preflight.inputs.files import locate
from preflight.job.measured import digests
from preflight.job.measurement_file import measurement_data, read_measurement
from preflight.records.measurement import Measurement
from preflight.records.record import record
from preflight.records.request import Request
from preflight.records.secrets import is_secret, redacted
from preflight.records.source import Source
from preflight.records.spec import JobSpec

SOURCE = Source("measurement", "the remembered measurement")
SETTLED_SECONDS = 2  # a file system's clock may be this coarse, so a younger file can change and keep its stamp

_DATA_KEYS = ("dataset.path", "model.path")
_PLACING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "MASTER_", "NCCL_", "GLOO_", "SLURM_", "WANDB_")  # they move no memory


@record
class CacheEntry:
    """One file of the cache. It holds no word of the command and no variable's value, as either may be a secret."""

    _: KW_ONLY
    measurement: Measurement
    directory: str
    script: str | None  # its real path
    files: list[str]  # the real paths of all that describes the job
    command: str  # a digest of the whole of it
    variables: dict[str, str]  # digests of those that the command sets
    stamps: dict[str, str]  # a file that still has its stamp need not be read again
    data: dict[str, str]  # stamps of the dataset and the model

    @classmethod
    def of(cls, request: Request, spec: JobSpec, measurement: Measurement) -> "CacheEntry":
        """Describe the job that has just been measured."""
        read = digests(source.file for source in spec.sources if source.file and source.kind != "job file")
        known = set(map(os.path.realpath, measurement.files))
        read = {path: value for path, value in read.items() if os.path.realpath(path) not in known}
        measurement = replace(measurement, files={**read, **measurement.files}, death=None)
        data = filter(None, (locate(spec.value(key), spec.folders) for key in _DATA_KEYS if spec.value(key)))
        return cls(
            measurement=measurement,
            directory=os.getcwd(),
            script=script_of(spec),
            files=sorted(known | files_of(request, spec)),
            command=digest(request.command),
            variables=variables_of(request),
            stamps=_settled_stamps({**measurement.files, **measurement.modules}),
            data={path: stamp(path) for path in data},
        )

    @classmethod
    def from_json(cls, text: str) -> "CacheEntry":
        """Read an entry. Raises InputError, KeyError, TypeError or ValueError for one of another release."""
        values = json.loads(text)
        return cls(**{**values, "measurement": read_measurement(values["measurement"], SOURCE)})

    def as_json(self) -> str:
        """Return the text that `from_json` reads."""
        return redacted(json.dumps({**vars(self), "measurement": measurement_data(self.measurement)}))

    @property
    def identity(self) -> str:
        """A name that a later measurement shares if it supersedes this one."""
        seen = self.measurement
        return digest([self.command, self.files, seen.card, seen.given, seen.finished])


def digest(value: object) -> str:
    """Return a short digest of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def script_of(spec: JobSpec) -> str | None:
    """Return the real path of the job's script."""
    script = spec.value("launch.script")
    return os.path.realpath(locate(script, spec.folders) or script) if script else None


def files_of(request: Request, spec: JobSpec) -> set[str]:
    """Return the real paths of the configs and scripts that describe a job."""
    paths = [*request.configs, *(source.file for source in spec.sources), script_of(spec)]
    return {os.path.realpath(path) for path in paths if path}


def variables_of(request: Request) -> dict[str, str]:
    """Return digests of the variables that the command sets for the script."""
    variables = dict(word.split("=", 1) for word in request.command if re.match(r"[A-Z_][A-Z0-9_]*=", word))
    return {
        name: digest(value)
        for name, value in variables.items()
        if not name.startswith(_PLACING_VARIABLES) and not is_secret(name, value)
    }


def stamp(path: str) -> str:
    """Return what changes when a file is written, or a folder gains or loses an entry. Empty if it is missing."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def _settled_stamps(then: dict[str, str]) -> dict[str, str]:
    stamps = {path: stamp(path) for path in then}
    settled = time.time() - SETTLED_SECONDS
    return {
        path: stamps[path]
        for path, now in digests(then).items()
        if now == then[path] and os.stat(path).st_ctime < settled
    }
