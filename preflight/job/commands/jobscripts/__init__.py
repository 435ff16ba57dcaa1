"""Shell scripts and batch scripts: the launch command inside, and how sure we are of it."""

import os
from collections.abc import Callable
from dataclasses import replace

from preflight.job.commands.jobscripts import sbatch
from preflight.job.commands.jobscripts.search import Candidate, Script, Search
from preflight.job.commands.launchers import read_launch
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.commands.launchers.surroundings import read_surroundings
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.source import Source
from preflight.records.spec import JobSpec, Note, Setting

_GIVE_THE_COMMAND = "add the line that starts the training: preflight ... -- torchrun ..."


def read_shell_script(path: str, text: str, scope: Scope) -> JobSpec:
    """A script given with `--config`, whose own arguments we are not told."""
    command = Command((), scope._replace(file=path, folders=("", os.path.dirname(path))))
    is_batch = sbatch.has_directives(text)
    script = Script(sbatch.submitted(command, text, {}) if is_batch else command, text, None)
    spec, is_found = _read(lambda search: search.script(script), command)
    if not is_found and not is_batch and not spec.scheduler and not spec.value("launch.env"):
        why = spec.notes[0].text if len(spec.notes) > 1 else "no line of this script starts Python or a launcher"
        raise InputError(f"{path}: this is not a training config: {why}")
    return replace(spec, sources=tuple(dict.fromkeys((Source("command", path), *spec.sources))))


def read_shell_command(command: Command) -> JobSpec:
    """`bash -c ...`, `./train.sh 8`, `sbatch job.sh`"""
    return _read(lambda search: search.command(command), command)[0]


def _read(start: Callable[[Search], None], outer: Command) -> tuple[JobSpec, bool]:
    """The job, and whether a launch command was found."""
    hopeful = Search(is_strict=False)
    start(hopeful)
    notes = tuple(dict.fromkeys(hopeful.notes))[:5]
    if not (best := hopeful.best()):
        name = outer.scope.file or " ".join(outer.words[:2])[:60]
        missing = Note(f"{name}: no launch command was found in it", _GIVE_THE_COMMAND, "launch.launcher")
        surroundings = read_surroundings(_without_a_launch(hopeful) or outer)
        return merge(JobSpec(sources=(Source("command", name),), notes=(*notes, missing)), surroundings), False
    chosen, strict = best[0], hopeful
    if hopeful.run.met_doubt:
        start(strict := Search(is_strict=True))
    spec = _with_doubt(read_launch(chosen.command), chosen, strict)
    notes = tuple(note for note in notes if note.fix)
    if len(best) > 1:
        notes += (
            Note(
                outer.scope.located(f"of {len(best)} launch commands, the first was read: line {chosen.place[0].line}")
            ),
        )
    return replace(spec, notes=(*spec.notes, *notes)), True


def _with_doubt(spec: JobSpec, chosen: Candidate, strict: Search) -> JobSpec:
    """What the strict pass does not find as well is a guess. A limit or a variable is never guessed."""
    twin = next((other for other in strict.candidates if other.place == chosen.place), None)
    is_one_of_several = not twin or strict.has_rival(twin)
    if twin and not is_one_of_several and twin.command[:2] == chosen.command[:2]:
        return spec
    sure = read_surroundings(twin.command) if twin and is_one_of_several else twin and read_launch(twin.command)
    known = sure.settings if sure else {}
    settings: dict[str, Setting] = {}
    for key, setting in spec.settings.items():
        if key == "launch.env" or key.startswith("resources."):
            settings |= {key: known[key]} if key in known else {}
        else:
            is_sure = setting.origin == "default" or (key in known and known[key][:2] == setting[:2])
            settings[key] = setting if is_sure else setting._replace(origin="guessed")
    wrapper = spec.python_wrapper or (None if sure and sure.python == spec.python else "a condition")
    return replace(spec, settings=settings, python_wrapper=wrapper)


def _without_a_launch(search: Search) -> Command | None:
    return search.last if search.last and search.last.request.scheduler else search.submission or search.last
