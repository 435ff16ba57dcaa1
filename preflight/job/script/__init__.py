"""The training script, parsed and never run."""

import os
from dataclasses import replace

from preflight.inputs.deadline import Stalled, within
from preflight.inputs.files import READ_SECONDS, locate, reason
from preflight.job.merge import merge
from preflight.job.scope import Scope, is_unresolved
from preflight.job.script.imports import read_imports
from preflight.job.script.source import parse, read_start
from preflight.records.script import ScriptFacts
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Note, Setting
from preflight.records.units import MiB, size_text

MAX_SCRIPT_BYTES = MiB

_PROCESS_WORDS = ("multiprocessing", "fork", "spawn", "notebook", "gloo")  # without one there is nothing to follow


def read_script(spec: JobSpec, scope: Scope) -> JobSpec:
    """Adds what the script shows. It never replaces a value that the user gave."""
    path = spec.value("launch.script")
    try:
        place, text = within(READ_SECONDS, lambda: _load(path, spec))
        found = _read(place, text, spec, scope)
    except FileNotFoundError:
        is_elsewhere = spec.scheduler in ("docker", "kubernetes") or is_unresolved(path)
        found = _unread(path, "no such file here", "" if is_elsewhere else "check the path and the working directory")
    except Stalled as error:
        found = _unread(path, str(error), "check that its mount is up")
    except OSError as error:
        found = _unread(path, reason(error), "" if os.path.isdir(path) else "check that it can be read")
    except SyntaxError as error:  # it may be written for a newer Python than ours
        found = _unread(path, f"line {error.lineno}: {error.msg}", "look at that line, unless it needs a newer Python")
    except ValueError as error:
        found = _unread(path, str(error), "")
    if (
        found.script
        and ("cuda" in text or "nccl" in text)
        and "is_available" not in text
        and "launch.device" not in {*spec.settings, *found.settings}
    ):
        found = merge(found, JobSpec({"launch.device": Setting("cuda", "stated", Source("script", file=path))}))
    return merge(spec, found)


def _unread(path: str, why: str, fix: str) -> JobSpec:
    return JobSpec(notes=(Note(f"the script {path} was not read: {why}", fix),))


def _load(path: str, spec: JobSpec) -> tuple[str, str]:
    place = locate(path, spec.folders) or path
    text, is_whole = read_start(place, MAX_SCRIPT_BYTES)
    if not is_whole:
        raise ValueError(f"it is larger than {size_text(MAX_SCRIPT_BYTES)}")
    return place, text


def _read(place: str, text: str, spec: JobSpec, scope: Scope) -> JobSpec:
    tree = parse(text)
    imports = within(READ_SECONDS, lambda: read_imports(tree, text, place))
    facts = ScriptFacts(tuple(site.name for site in imports), import_sites=imports)
    if not any(word in text for word in _PROCESS_WORDS):
        return JobSpec(script=facts)
    from preflight.job.script.processes import read_processes

    found, touch = read_processes(tree, text, os.path.basename(place), spec, scope)
    settings = {key: new for key, new in found.settings.items() if not _is_given(spec, key)}
    rules = () if _is_given(spec, "launch.start_method") else found.rules
    return replace(found, settings=settings, rules=rules, script=facts._replace(cuda_before_fork=touch))


def _is_given(spec: JobSpec, key: str) -> bool:
    if key not in spec.settings:
        return False
    return key == "launch.nproc" or spec.settings[key].origin not in ("default", "framework")
