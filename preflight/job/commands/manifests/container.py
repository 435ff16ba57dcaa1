"""The command of a container, which Kubernetes and Compose share."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from preflight.job.commands.kinds import CONFIG_SUFFIXES
from preflight.job.commands.launchers.builder import OptionBuilder
from preflight.job.commands.launchers.options import Option, whole_number
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.commands.launchers.surroundings import read_surroundings
from preflight.job.commands.reader import read_command
from preflight.job.configs import load_named, read_named
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.job import Job
from preflight.records.settings import Note, Setting
from preflight.records.source import Source
from preflight.records.spec import JobSpec

MAX_CONFIGS = 8

_VARIABLES = {
    "train.batch_size": r"(PER_DEVICE_|MICRO_)?(TRAIN_)?BATCH_SIZE",
    "train.grad_accum": r"GRAD(IENT)?_ACCUM(ULATION)?(_STEPS)?",
    "train.seq_len": r"(MAX_)?SEQ_LEN(GTH)?",
    "loader.num_workers": r"DATALOADER_(NUM_)?WORKERS",
}
_IDLE = r"(sleep|tail|jupyter\S*)( .*)?|(ba|z)?sh"


def read_container(words: Sequence[str], scope: Scope, request: JobSpec, variable_line: str) -> JobSpec:
    """Return a container's job. `words` follow the image's entry point, unless the manifest replaces it.

    `variable_line` is how the manifest gives a variable its value, with `{name}` and `{value}`.
    """
    configs = [path for name, path in scope.exported.items() if "CONFIG" in name.upper()]
    if not words or re.fullmatch(_IDLE, " ".join([os.path.basename(words[0]), *words[1:]]), re.DOTALL):
        note = Note(scope.located("the container names no launch command"), key="launch.launcher")
        command = merge(JobSpec(notes=(note,)), read_surroundings(Command((), scope)))
        configs += scope.mounted
    else:
        command = read_command(("entrypoint", *words) if words[0].startswith("-") else words, scope)
    spec = merge(request, _read_variables(scope, variable_line), _read_configs(configs, scope), command)
    return replace(
        spec, sources=tuple(dict.fromkeys((Source("command", scope.file), *spec.sources))), scheduler=request.scheduler
    )


def _read_configs(paths: Sequence[str], scope: Scope) -> JobSpec:
    """Some images are told of their config by a variable, or look for it where it is mounted."""
    paths = [path for path in dict.fromkeys(paths) if path.endswith(CONFIG_SUFFIXES)]
    documents = [load_named(path, scope)[0] for path in paths[:MAX_CONFIGS]]
    return merge(*(read_named(document, (), scope) for document in documents if document))


def _read_variables(scope: Scope, line: str) -> JobSpec:
    """Other scripts take their settings from variables with the usual names."""
    builder = OptionBuilder("env", scope)
    for key, pattern in _VARIABLES.items():
        name = next((name for name in scope.exported if re.fullmatch(pattern, name)), None)
        if name and (number := whole_number(Option(scope.exported[name], ""))):
            builder.state(key, number, name, "guessed")
            builder.spellings[key] = partial(_variable_line, line, name)
    return builder.spec()


def _variable_line(line: str, name: str, value: int, job: Job) -> str:
    return line.format(name=name, value=f'"{value}"')


def with_a_rank_per_gpu(spec: JobSpec) -> JobSpec:
    """Where nothing says how many ranks there are, the GPUs that are asked for are the best guess."""
    gpus = spec.settings.get("resources.gpus")
    if not gpus or not gpus.value or "launch.nproc" in spec.settings:
        return spec
    guess = Setting(gpus.value, "default", gpus.source.with_remark("one per GPU"))
    return replace(spec, settings={**spec.settings, "launch.nproc": guess})
