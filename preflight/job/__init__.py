"""Turning configs and commands into a job."""

from dataclasses import replace

from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.request import Request
from preflight.records.settings import Note
from preflight.records.spec import JobSpec


def read_job(request: Request) -> JobSpec:
    """Read a request's job. Later sources win: the configs, the command, the rank that we run in, our own flags."""
    from preflight.job.commands.files import read_file
    from preflight.job.rank import read_rank

    scope = scope_for(request)
    specs = [read_file(path, scope) for path in request.configs]
    if request.command:
        from preflight.job.commands.reader import read_command

        specs.append(read_command(request.command, scope))
    flags = tuple(dict.fromkeys(setting.source for key, setting in request.settings.items() if key != "ignore"))
    rank = read_rank(scope.inherited, merge(*specs), bool(request.command))
    specs.append(rank)
    spec = merge(*specs, JobSpec(request.settings, sources=flags))
    others = tuple(_finished(other, scope) for other in spec.other_launches)
    return replace(_finished(spec, scope), other_launches=others)


def _finished(spec: JobSpec, scope: Scope) -> JobSpec:
    """Add what depends on all the sources together."""
    script = spec.settings.get("launch.script")
    if script and script.source.kind != "command":  # the reader of a command has parsed its script
        from preflight.job.script import with_named_script

        spec = with_named_script(spec, scope)
    notes = tuple(note for note in spec.notes if not _is_answered(note, spec))
    return replace(spec, notes=notes)


def _is_answered(note: Note, spec: JobSpec) -> bool:
    setting = spec.settings.get(note.key)
    if note.key == "launch.device":  # a container without GPUs is fine only for a job that needs none
        return setting is not None and setting.value != "cuda"
    return setting is not None and setting.origin == "stated"


def scope_for(request: Request) -> Scope:
    """Return the job's scope. With `--machine`, nothing of this host's environment reaches the job."""
    return Scope() if request.machine else Scope.of_this_host()
