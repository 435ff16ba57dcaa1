"""Turning configs and commands into a job."""

from dataclasses import replace

from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.reading import Note, Reading
from preflight.records.request import Request


def read_job(request: Request) -> Reading:
    """Later sources win: the configs, the launch command, the rank that we run in, our own flags."""
    from preflight.job.configs import read_config
    from preflight.job.rank import read_rank

    scope = scope_for(request)
    readings = [read_config(path, scope=scope) for path in request.configs]
    if request.command:
        from preflight.job.launchers import read_command

        readings.append(read_command(request.command, scope))
    flags = tuple(dict.fromkeys(setting.source for key, setting in request.settings.items() if key != "ignore"))
    rank = read_rank(scope.inherited, merge(*readings), bool(request.command))
    readings.append(replace(rank, foreign=False) if flags else rank)  # our flags are our own format, in a rank too
    reading = merge(*readings, Reading(request.settings, sources=flags))
    if reading.value("launch.script"):
        from preflight.job.script import read_script

        reading = read_script(reading, scope)
    if reading.is_measured:
        from preflight.job.measured import recall

        reading = recall(reading, request.command)
    if request.command and not request.configs and "--set" not in flags and _may_need_no_gpu(reading):
        reading = replace(reading, foreign=True)  # nothing is in our format, so our default device proves nothing
    notes = tuple(note for note in reading.notes if not _is_answered(note, reading))
    return replace(reading, notes=notes, foreign=reading.foreign and bool(reading.sources))


def _may_need_no_gpu(reading: Reading) -> bool:
    return not reading.script.names_cuda if reading.script else not reading.value("launch.script")


def _is_answered(note: Note, reading: Reading) -> bool:
    setting = reading.settings.get(note.key)
    if note.key == "launch.device":  # a container without GPUs is fine only for a job that needs none
        return setting is not None and setting.value != "cuda"
    return setting is not None and setting.origin == "stated"


def scope_for(request: Request) -> Scope:
    """With `--machine`, nothing of this host's environment reaches the job."""
    return Scope() if request.machine else Scope.of_this_host()
