"""The command of a container, which Kubernetes and Compose share."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from preflight.job.launchers import read_command
from preflight.job.launchers.named import load_named, read_named
from preflight.job.launchers.prefixes import Command
from preflight.job.launchers.surroundings import read_surroundings
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.reading import Note, Reading, Setting

MAX_CONFIGS = 8

_IDLE = r"(sleep|tail|jupyter\S*)( .*)?|(ba|z)?sh"


def read_container(words: Sequence[str], scope: Scope, request: Reading) -> Reading:
    """`words` follow the image's entry point, which we cannot see, unless the manifest replaces it."""
    is_idle = not words or re.fullmatch(_IDLE, " ".join([os.path.basename(words[0]), *words[1:]]), re.DOTALL)
    if is_idle:
        note = Note(scope.source("the container names no launch command"), key="launch.launcher")
        command = merge(Reading(notes=(note,)), read_surroundings(Command((), scope)))
    else:
        command = read_command(("entrypoint", *words) if words[0].startswith("-") else words, scope)
    reading = merge(request, _configs_in_variables(scope), command)
    return replace(reading, sources=tuple(dict.fromkeys((scope.file, *reading.sources))), scheduler=request.scheduler)


def _configs_in_variables(scope: Scope) -> Reading:
    """Some images are told of their config by a variable."""
    paths = [
        path
        for name, path in scope.exported.items()
        if "CONFIG" in name.upper() and path.endswith((".json", ".yaml", ".yml", ".toml"))
    ]
    documents = [load_named(path, scope)[0] for path in paths[:MAX_CONFIGS]]
    return merge(*(read_named(document, ()) for document in documents if document))


def with_a_rank_per_gpu(reading: Reading) -> Reading:
    """Where nothing says how many ranks there are, the GPUs that are asked for are the best guess."""
    gpus = reading.settings.get("resources.gpus")
    if not gpus or not gpus.value or "launch.nproc" in reading.settings:
        return reading
    guess = Setting(gpus.value, "default", f"{gpus.source}: one per GPU")
    return replace(reading, settings={**reading.settings, "launch.nproc": guess}, foreign=True)
