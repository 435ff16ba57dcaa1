"""Taking the fingerprint of a job: of its command, and of the files, folders and variables that it read."""

import hashlib
import json
import os
import re
import shlex
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from itertools import islice
from typing import NamedTuple

from preflight.inputs.files import locate, read_text
from preflight.job.commands.kinds import SHELL_SUFFIXES
from preflight.measurements.settings import batch_setting, find_flag
from preflight.records.errors import InputError
from preflight.records.measurement import Fingerprint, Measurement
from preflight.records.request import Request
from preflight.records.secrets import is_secret
from preflight.records.settings import Setting
from preflight.records.spec import JobSpec
from preflight.records.units import MiB

DIGEST_LETTERS = 16
MOST_DIGESTED_BYTES = MiB
MOST_DIGESTED_NAMES = 10_000
MOST_PATHS = 200  # of data files, and of folders, so that comparing them stays instant however large the dataset
SETTLED_SECONDS = 2  # a file system's clock may be this coarse, so a younger file can change and keep its stamp
UNSET = "unset"

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini", ".json", *SHELL_SUFFIXES)
_PREFLIGHT = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")
_NOT_THE_USERS = r"^/(usr|lib\w*|s?bin|etc|proc|sys|dev|run|var)/|/\.[^/]+/|/lib/python3|-packages/|\.(pyc|so[.\d]*)$"
# They say where and as whom the job runs, and move no memory.
_PLACING = re.compile(
    r"(MASTER|NCCL|GLOO|SLURM|OMPI|PBS|TORCHELASTIC|WANDB|XDG|PREFLIGHT|BASH)_\w+|(\w+_)?(RANK|WORLD_SIZE)|\w*PATH"
    r"|CUDA_VISIBLE_DEVICES|HOME|USER|HOSTNAME|(OLD)?PWD|TMPDIR|RANDOM|TERM|COLUMNS|OMP_NUM_THREADS"
)
_TUNING_PREFIXES = ("PYTORCH_", "TORCH", "ACCELERATE_", "FSDP_")
_READ_NATIVELY = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class Inputs(NamedTuple):
    """What a run was seen to read. Paths are absolute."""

    modules: Collection[str] = ()
    files: Collection[str] = ()
    folders: Collection[str] = ()  # that it listed
    own_variables: Mapping[str, str | None] = {}  # that the user's code looked up, with the values that it got
    library_variables: Mapping[str, str | None] = {}
    libraries: Mapping[str, str] = {}


def fingerprint_before(request: Request, spec: JobSpec) -> Fingerprint:
    """Fingerprint what the request names. This comes before the run, so that an edit during it shows afterwards."""
    words = (word.rpartition("=")[2] for word in request.command)
    named = [word for word in words if word.endswith((*_CONFIG_SUFFIXES, ".py"))]
    named += [source.file for source in spec.sources if source.file]
    data = [locate(spec.value(key), spec.folders) for key in ("dataset.path", "model.path") if spec.value(key)]
    digests, stamps = _states(_relative(path) for path in (*named, *data) if path)
    return Fingerprint(
        command=command_digest(request.command),
        command_but_batch=command_digest(request.command, apart_from=batch_setting(spec)),
        whole_command=digest(request.command),
        directory=directory_digest(),
        digests=digests,
        stamps=stamps,
    )


def with_inputs(measurement: Measurement, before: Fingerprint, request: Request, inputs: Inputs) -> Measurement:
    """Complete a measurement's fingerprint with what its run read."""
    modules = _users_paths(inputs.modules)
    files = [path for path in _users_paths(inputs.files) if path not in modules and os.path.isfile(path)]
    folders = _patterns(_users_paths(inputs.folders), modules, files)
    digests, stamps = _states([*modules, *_sample(files), *_sample(folders)])
    stamps = {path: value for path, value in stamps.items() if path not in before.digests}
    digests |= before.digests
    outside = launch_variables(request)
    tuning = {name: value for name, value in inputs.library_variables.items() if name.startswith(_TUNING_PREFIXES)}
    tuning |= {name: outside.get(name) for name in _READ_NATIVELY}
    own = {**_variables_in_files(digests, inputs, outside), **_assigned_variables(request), **inputs.own_variables}
    fingerprint = replace(
        before,
        given_settings=measurement.fingerprint.given_settings,
        digests=digests,
        stamps={**stamps, **before.stamps},
        variables=_variable_states({name: own[name] for name in own if name not in tuning}, outside),
        library_variables=_variable_states(tuning, outside),
        libraries=inputs.libraries,
        card=measurement.fingerprint.card,
        taken_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )
    return replace(measurement, fingerprint=fingerprint)


def _relative(path: str) -> str:
    """Shorten a path under the working directory, so that it still holds when the project moves."""
    relative = os.path.relpath(path)
    return os.path.abspath(path) if relative.startswith(os.pardir) else relative


def _users_paths(paths: Iterable[str]) -> list[str]:
    """Leave out what belongs to the system, to Python, to a hidden cache or to preflight."""
    own = {_relative(path) for path in paths if not path.startswith(_PREFLIGHT)}
    return sorted(path for path in own if not re.search(_NOT_THE_USERS, os.path.join(os.curdir, path)))


def _patterns(folders: Iterable[str], modules: Iterable[str], files: Sequence[str]) -> list[str]:
    """Return a pattern for the names that matter in each folder. Logs and outputs come and go beside the code."""
    code_folders = {".", *map(os.path.dirname, modules)}
    patterns = set()
    for folder in folders:
        if folder not in code_folders:
            patterns.add(os.path.join(folder, "*"))
            continue
        for path in files:
            if (os.path.dirname(path) or ".") == folder and not path.endswith((*_CONFIG_SUFFIXES, ".py")):
                patterns.add(os.path.join(folder, "*" + os.path.splitext(path)[1]))
    return sorted(patterns)


def _sample(paths: Sequence[str]) -> list[str]:
    """Take the shallowest paths, which are configs, indexes and a dataset's top, and others evenly from the rest."""
    by_depth = sorted(paths, key=lambda path: (not path.endswith(_CONFIG_SUFFIXES), path.count(os.sep)))
    half = MOST_PATHS // 2
    return by_depth[:half] + by_depth[half :: len(paths) // half + 1]


def _states(paths: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the digests and the stamps of those of these paths and patterns that exist."""
    digests, stamps = {}, {}
    for path in paths:
        if not (stamped := stamp(path)):
            continue
        if content := content_digest(path):
            digests[path] = content
        changed_at = int(stamped.split()[-1]) / 1e9
        if not content or changed_at < time.time() - SETTLED_SECONDS:
            stamps[path] = stamped
    return digests, stamps


def stamp(path: str) -> str:
    """Return what changes when a file is written, or a pattern's folder gains or loses a name. Empty if missing."""
    with suppress(OSError, ValueError):
        status = os.stat(os.path.dirname(path) if _is_pattern(path) else path)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def _is_pattern(path: str) -> bool:
    return os.path.basename(path).startswith("*")


def content_digest(path: str) -> str | None:
    """Return a digest of a file's text, or of the names that match a pattern. None if that would take long."""
    with suppress(InputError, OSError):
        if _is_pattern(path):
            folder, pattern = os.path.split(path)
            with os.scandir(folder) as entries:
                names = [entry.name for entry in islice(entries, MOST_DIGESTED_NAMES + 1)]
            if len(names) <= MOST_DIGESTED_NAMES:
                return digest(sorted(name for name in names if name.endswith(pattern[1:])))
        elif os.path.isfile(path) and os.path.getsize(path) <= MOST_DIGESTED_BYTES:
            return _text_digest(read_text(path))
    return None


def _variables_in_files(paths: Iterable[str], inputs: Inputs, outside: Mapping[str, str]) -> dict[str, str | None]:
    """Return the variables that a job script expands, and those that a library looked up as a config told it to."""
    found: dict[str, str | None] = {}
    for path in paths:
        with suppress(InputError):
            text = read_text(path) if path.endswith(_CONFIG_SUFFIXES) else ""
            for name in re.findall(r"(?:\$\{?|env:)([A-Za-z_]\w*)", text):
                if path.endswith(SHELL_SUFFIXES) or name in inputs.library_variables:
                    found[name] = inputs.library_variables.get(name, outside.get(name))
    return found


def _variable_states(seen: Mapping[str, str | None], outside: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """A job script may set a variable before it calls preflight or after, so both its values mean the same job."""
    states = {}
    for name in sorted(seen):
        if not _PLACING.fullmatch(name):
            states[name] = tuple(dict.fromkeys(value_digest(name, one) for one in (outside.get(name), seen[name])))
    return states


def launch_variables(request: Request) -> dict[str, str]:
    """Return the variables that the launch command starts with."""
    return {**os.environ, **_assigned_variables(request)}


def _assigned_variables(request: Request) -> dict[str, str]:
    return dict(word.split("=", 1) for word in request.command if re.match(r"[A-Z_][A-Z0-9_]*=", word))


def value_digest(name: str, value: str | None) -> str:
    """Return a digest of a variable's value. A secret counts as unset, since a digest could give a short one away."""
    if value is None or (is_secret(name, value) and not ("TOKENS" in name and value.isdecimal())):
        return UNSET
    return digest(value)


def command_digest(command: Sequence[str], apart_from: Setting | None = None) -> str | None:
    """Return a digest of the script and its arguments, or None where a job script hides them."""
    from preflight.job.commands.launchers import split_command

    try:
        argv = split_command(command).argv
    except InputError:
        return None
    left_out = find_flag(argv, apart_from) if apart_from else ()
    return _text_digest(shlex.join(word for at, word in enumerate(argv) if at not in left_out))


def directory_digest() -> str:
    """Return what tells the working directory from a copy of it, even under the same name on another machine."""
    return digest([os.getcwd(), os.stat(os.curdir).st_ino])


def digest(value: object) -> str:
    """Return a short digest of any value that JSON can hold."""
    return _text_digest(json.dumps(value, sort_keys=True))


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:DIGEST_LETTERS]
