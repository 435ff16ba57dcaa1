"""Docker Compose."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preflight.inputs.documents import Document
from preflight.job.commands.launchers import docker
from preflight.job.commands.launchers.builder import OptionBuilder
from preflight.job.commands.launchers.options import assignments
from preflight.job.commands.manifests.container import read_container, with_a_rank_per_gpu
from preflight.job.commands.manifests.fields import at, items, mapping, option, text
from preflight.job.commands.shell.expansion import Expander
from preflight.job.commands.shell.state import Pass, State
from preflight.job.commands.shell.tokens import Letters, Scanner, ShellError
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.settings import Note
from preflight.records.spec import JobSpec

MAX_FILES = 8  # of variables, and services that extend each other
MAX_COMMAND = 100_000  # characters

_LIMITS = ("deploy", "resources", "limits")


def read_compose(document: Document, outside: Scope) -> JobSpec:
    """Return the job of the service that is likeliest to train."""
    path, folder = document.path, os.path.dirname(document.path)
    services = {name: one for name, one in mapping(document.data, "services").items() if isinstance(one, dict)}
    name = max(services, key=lambda name: _likeness(name, _extended(services[name], services)))
    beside = outside._replace(folders=(folder,))
    variables = _variables_in(".env", beside) | dict(outside.inherited)
    expander = Expander(State(Pass(), Scope(variables), "", ()), lambda script: f"$({script})")
    try:
        for variable in [one for one in variables if one not in outside.inherited]:  # each may use those above
            variables[variable] = _interpolated(variables[variable], expander)
        service = _interpolated(_extended(services[name], services), expander)
    except ShellError as error:
        raise InputError(f"{path}: a ${{...}} in the service {name} or in .env cannot be read: {error}") from None
    scope = docker.container_scope(outside)._replace(file=path, folders=("", folder))
    scope = docker.with_binds(scope.exporting(_environment(service, beside, variables)), _volumes(service), folder)
    if working := text(service, "working_dir"):
        scope = scope.entering(working)
    words = [word for key in ("entrypoint", "command") for word in _words(service, key)]
    spec = with_a_rank_per_gpu(read_container(words, scope, _read_request(service, scope), "{name}: {value}"))
    notes = [Note(scope.located(f"of {len(services)} services, {name} was read"))] if len(services) > 1 else []
    if "extends" in service:
        notes.append(
            Note(scope.located(f"what {name} extends was not read"), "pass the output of `docker compose config`")
        )
    return replace(spec, notes=(*spec.notes, *notes))


def _likeness(name: str, service: dict[str, Any]) -> tuple[bool, ...]:
    command = " ".join(_words(service, "entrypoint") + _words(service, "command"))
    launches = re.search(r"torchrun|torch\.distributed|accelerate|deepspeed", command)
    return bool(launches), "train" in name + command, _has_gpus(service), "shm_size" in service or "ipc" in service


def _extended(service: dict[str, Any], services: Mapping[str, Any]) -> dict[str, Any]:
    """With the services of the same file that it extends. `extends` stays where it names another file."""
    for _ in range(MAX_FILES):
        base = services.get(text(service, "extends", "service") or text(service, "extends"))
        if base is None or at(service, "extends", "file"):
            break
        service = _laid_over(base, {key: value for key, value in service.items() if key != "extends"})
    return service


def _laid_over(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = base | top
    for key in base.keys() & top.keys():
        if isinstance(base[key], dict) and isinstance(top[key], dict):
            merged[key] = _laid_over(base[key], top[key])
        elif key in ("environment", "volumes"):
            merged[key] = _entries(base, key) + _entries(top, key)
    return merged


def _interpolated(data: Any, expander: Expander) -> Any:
    """`${NAME:-default}` and its kind work as in a shell. `$$` is a dollar, and a backslash is nothing special."""
    if isinstance(data, dict):
        return {key: _interpolated(value, expander) for key, value in data.items()}
    if isinstance(data, list):
        return [_interpolated(value, expander) for value in data]
    if not isinstance(data, str) or "$" not in data:
        return data
    escaped = re.sub(r"\$\$|[\\`]|\$(?![{A-Za-z_])", lambda found: "\\" + found[0][0], data)
    return expander.text((Letters("", True), *Scanner(escaped).template()))


def _words(service: dict[str, Any], key: str) -> list[str]:
    try:
        return [text(word) for word in items(service, key)] or shlex.split(text(service, key)[:MAX_COMMAND])
    except ValueError:
        return text(service, key).split()


def _entries(service: dict[str, Any], key: str) -> list[Any]:
    """A list, a single value, or a mapping as `NAME=value`."""
    pairs = [name if value is None else f"{name}={text(value)}" for name, value in mapping(service, key).items()]
    return pairs or items(service, key) or list(filter(None, [text(service, key)]))


def _variables_in(path: str, scope: Scope) -> dict[str, str]:
    try:
        lines = scope.read(path)[1].split("\n")
    except InputError:
        return {}
    found = assignments(line.strip().removeprefix("export ") for line in lines)
    return {name: value.partition(" #")[0].strip().strip("\"'") for name, value in found.items()}


def _environment(service: dict[str, Any], beside: Scope, outside: Mapping[str, str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for file in _entries(service, "env_file")[:MAX_FILES]:
        variables |= _variables_in(text(file, "path") or text(file), beside)
    entries = [text(entry) for entry in _entries(service, "environment")]
    return variables | {name: outside[name] for name in entries if name in outside} | assignments(entries)


def _volumes(service: dict[str, Any]) -> list[str]:
    entries = items(service, "volumes")
    return [text(one) or f"{text(one, 'source')}:{text(one, 'target')}" for one in entries]


def _devices(service: dict[str, Any]) -> list[Any]:
    reserved = items(service, "deploy", "resources", "reservations", "devices")
    gpus = [one for one in reserved if "gpu" in items(one, "capabilities") or at(one, "driver") in ("nvidia", "cdi")]
    return gpus or items(service, "gpus")


def _has_gpus(service: dict[str, Any]) -> bool:
    return bool(_devices(service) or service.get("gpus") or service.get("runtime") or service.get("devices"))


def _read_request(service: dict[str, Any], scope: Scope) -> JobSpec:
    builder = OptionBuilder("Compose", scope)
    memory = option(service, *_LIMITS, "memory") or option(service, "mem_limit")
    builder.read("resources.memory", memory, docker.size)
    builder.read("resources.shm", option(service, "shm_size"), docker.size)
    cpus = option(service, *_LIMITS, "cpus") or option(service, "cpus")
    builder.read("resources.cpus", cpus)
    builder.spellings |= {
        "resources.memory": lambda size, job: _line(memory.name if memory else "mem_limit", docker.size_text(size)),
        "resources.shm": lambda size, job: f"shm_size: {docker.size_text(size)}",
        "resources.cpus": lambda count, job: _line(cpus.name if cpus else "cpus", f'"{count:g}"'),
    }
    mounts = [*_volumes(service), *map(text, _entries(service, "tmpfs"))]
    is_replaced = text(service, "ipc") not in ("", "private", "shareable") or any("/dev/shm" in one for one in mounts)
    docker.settle_shm(builder, is_replaced, is_given="shm_size" in service or "extends" in service)
    device = next(iter(_devices(service)), None)
    if ids := items(device, "device_ids"):
        docker.read_gpu_ids(",".join(map(text, ids)), "device_ids", builder)
    elif not device and service.get("runtime"):
        docker.read_gpu_ids(scope.exported.get("NVIDIA_VISIBLE_DEVICES", ""), "NVIDIA_VISIBLE_DEVICES", builder)
    elif text(device, "count") not in ("all", "-1"):
        builder.read("resources.gpus", option(device, "count"))
    builder.spellings["resources.gpus"] = lambda count, job: f"devices: [{{capabilities: [gpu], count: {count}}}]"
    if not _has_gpus(service) and "extends" not in service:
        docker.note_no_gpu(builder, "gpus: all")
    return builder.spec(scheduler="docker")


def _line(path: str, value: str) -> str:
    """`a.b` as `a: {b: value}`."""
    first, *rest = path.split(".")
    return f"{first}: " + "".join(f"{{{key}: " for key in rest) + value + "}" * len(rest)
