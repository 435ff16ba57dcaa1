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
from typing import NamedTuple

from preflight.inputs.files import file_stamp, locate, read_text
from preflight.inputs.secrets import is_secret
from preflight.job.commands.kinds import is_shell_script
from preflight.measurements.paths import (
    SOURCE_SUFFIXES,
    is_pattern,
    matching_paths,
    paths_to_watch,
    relative,
    users_paths,
)
from preflight.measurements.settings import batch_setting, find_flag
from preflight.records.errors import InputError
from preflight.records.measurement import Fingerprint, Measurement
from preflight.records.request import Request
from preflight.records.settings import Setting
from preflight.records.spec import JobSpec
from preflight.records.units import MiB

DIGEST_LETTERS = 16
MOST_DIGESTED_BYTES = MiB
SETTLED_SECONDS = 2  # a file system's clock may be this coarse, so a younger file can change and keep its stamp
UNSET = "unset"

# They say where and as whom the job runs, and move no memory.
_PLACING = re.compile(
    r"(MASTER|NCCL|GLOO|SLURM(?!_ARRAY_TASK_ID)|OMPI|PBS|TORCHELASTIC|WANDB|XDG|PREFLIGHT|BASH)_\w+"
    r"|((LOCAL|GLOBAL|GROUP|NODE|ROLE|MACHINE|CROSS|PMIX?)_)?(RANK|WORLD_SIZE)|(\w*LIBRARY_|PYTHON|C|MAN|MODULE)?PATH"
    r"|CUDA_VISIBLE_DEVICES|HOME|USER|HOSTNAME|(OLD)?PWD|TMPDIR|RANDOM|TERM|COLUMNS|OMP_NUM_THREADS|SHLVL|_"
)
_TUNING_PREFIXES = ("PYTORCH_", "TORCH")
_CONFIGURING_PREFIXES = ("ACCELERATE_", "FSDP_")  # they choose the precision and the sharding
_READ_NATIVELY = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


class Inputs(NamedTuple):
    """What a run was seen to read. Paths are absolute."""

    modules: Collection[str] = ()
    files: Collection[str] = ()
    folders: Collection[str] = ()  # that it listed
    written: Collection[str] = ()  # the files that it replaced, and the folders that it made or added to
    own_variables: Mapping[str, str | None] = {}  # that the user's code looked up, with the values that it got
    library_variables: Mapping[str, str | None] = {}
    libraries: Mapping[str, str] = {}


def fingerprint_before(request: Request, spec: JobSpec) -> Fingerprint:
    """Fingerprint what the request names. This comes before the run, so that an edit during it shows afterwards."""
    words = (word.rpartition("=")[2] for word in request.command)
    named = [word for word in words if word.endswith(SOURCE_SUFFIXES)]
    named += [source.file for source in spec.sources if source.file]
    data = [locate(spec.value(key), spec.folders) for key in ("dataset.path", "model.path") if spec.value(key)]
    digests, stamps = _states(relative(path) for path in (*named, *data) if path)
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
    digests, stamps = _states_of_inputs(before, inputs)
    outside = launch_variables(request)
    tuning = {name: value for name, value in inputs.library_variables.items() if name.startswith(_TUNING_PREFIXES)}
    tuning |= {name: outside.get(name) for name in _READ_NATIVELY}
    own = {name: value for name, value in inputs.library_variables.items() if name.startswith(_CONFIGURING_PREFIXES)}
    own |= {**_variables_in_files(digests, inputs, outside), **_assigned_variables(request), **inputs.own_variables}
    fingerprint = replace(
        before,
        given_settings=measurement.fingerprint.given_settings,
        digests=digests,
        stamps=stamps,
        variables=_variable_states({name: own[name] for name in own if name not in tuning}, outside),
        library_variables=_variable_states(tuning, outside),
        libraries=inputs.libraries,
        card=measurement.fingerprint.card,
        taken_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )
    return replace(measurement, fingerprint=fingerprint)


def _states_of_inputs(before: Fingerprint, inputs: Inputs) -> tuple[dict[str, str], dict[str, str]]:
    """Return the digests and stamps of what was read. A file that the request names keeps those from before the run."""
    modules, files, written = users_paths(inputs.modules), users_paths(inputs.files), users_paths(inputs.written)
    named = {*before.digests, *before.stamps}
    named_folders = set(filter(os.path.isdir, named))
    named_files = named - named_folders - (written - files)  # `--metrics out.json` names an output
    watched = paths_to_watch(modules, files, users_paths(inputs.folders) | named_folders, written)
    digests, stamps = _states(path for path in watched if path not in named_files)
    digests |= {path: value for path, value in before.digests.items() if path in named_files}
    stamps |= {path: value for path, value in before.stamps.items() if path in named_files}
    return digests, stamps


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
    """Return the stamp of a file, or of a pattern's folder."""
    return file_stamp(os.path.dirname(path) if is_pattern(path) else path)


def content_digest(path: str) -> str | None:
    """Return a digest of a file's text, or of the names that match a pattern. None if that would take long."""
    if is_pattern(path):
        paths = matching_paths(path)
        return None if paths is None else digest([os.path.basename(one) for one in paths])
    with suppress(InputError, OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= MOST_DIGESTED_BYTES:
            return _text_digest(read_text(path))
    return None


def _variables_in_files(paths: Iterable[str], inputs: Inputs, outside: Mapping[str, str]) -> dict[str, str | None]:
    """Return the variables that a job script expands, and those that a library looked up as code or a config asked."""
    found: dict[str, str | None] = {}
    for path in paths:
        with suppress(InputError):
            text = read_text(path)
            if path.endswith(SOURCE_SUFFIXES):
                for name in inputs.library_variables.keys() & re.findall(r"\w+", text):
                    found[name] = inputs.library_variables[name]
            if is_shell_script(path, text.partition("\n")[0]):  # further down, a dataset may look like one
                sums = " ".join(re.findall(r"\(\((.*)\)\)", text))  # in `$((BATCH * 2))`, a name needs no `$`
                for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text) + re.findall(r"[A-Za-z_]\w*", sums):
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
    if value is None:
        return UNSET
    is_count = value.isdecimal() and re.search("TOKENS|_LEN|^N(UM)?_", name)
    if is_secret(name.replace("TOKENIZER", ""), value) and not is_count:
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


def directory_digest(folder: str = os.curdir) -> str:
    """Return what tells a directory from a copy of it, even under the same name on another machine."""
    return digest([os.path.realpath(folder), os.stat(folder).st_ino])


def digest(value: object) -> str:
    """Return a short digest of any value that JSON can hold."""
    return _text_digest(json.dumps(value, sort_keys=True))


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:DIGEST_LETTERS]
