"""The training script, parsed and never run."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

from preflight.inputs.deadline import Stalled
from preflight.inputs.files import reason
from preflight.job.merge import merge
from preflight.job.scope import Scope, is_unresolved
from preflight.job.script.source import load
from preflight.job.script.start import ScriptStart
from preflight.records.settings import Note
from preflight.records.spec import JobSpec

if TYPE_CHECKING:
    from preflight.job.script.reading import ParsedScript


def open_script(path: str, start: ScriptStart) -> ParsedScript | Note:
    """Parse and follow a script, or say why that could not be done."""
    scope = start.scope
    place = scope.find(path) or path
    try:
        text = load(place, scope)
        from preflight.job.script.reading import ParsedScript

        return ParsedScript(place, text, start)
    except FileNotFoundError:
        is_elsewhere = scope.in_container or is_unresolved(path)
        return _unread(path, "no such file here", "" if is_elsewhere else "check the path and the working directory")
    except Stalled as error:
        return _unread(path, str(error), "check that its mount is up")._replace(is_undecided=True)
    except OSError as error:
        return _unread(path, reason(error), "" if os.path.isdir(place) else "check that it can be read")
    except SyntaxError as error:  # it may be written for a newer Python than ours
        return _unread(path, f"line {error.lineno}: {error.msg}", "look at that line, unless it needs a newer Python")
    except ValueError as error:
        return _unread(path, str(error), "")


def _unread(path: str, why: str, fix: str) -> Note:
    return Note(f"the script {path} was not read: {why}", fix)


def with_named_script(spec: JobSpec, scope: Scope) -> JobSpec:
    """Add the script that the key `launch.script` names. We are not shown its arguments.

    Job keys describe the training here, so only how and where the script starts is taken from it.
    """
    scope = scope._replace(folders=("", *spec.folders)).exporting(spec.value("launch.env") or {})
    script = open_script(spec.value("launch.script"), ScriptStart.under(spec, scope, None))
    if isinstance(script, Note):
        return merge(replace(spec, script=None), JobSpec(notes=(script,)))
    shown = script.spec()
    settings = {key: one for key, one in shown.settings.items() if key.startswith(("launch.", "loader.start_method"))}
    return merge(spec, JobSpec(settings, rules=shown.rules, script=shown.script))
