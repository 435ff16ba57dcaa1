"""Shell scripts and batch scripts: the launch command inside, and how sure we are of it."""

import os
from collections.abc import Callable
from dataclasses import replace

from preflight.job.commands.jobscripts import sbatch
from preflight.job.commands.jobscripts.search import Candidate, LaunchSearch, ShellScript
from preflight.job.commands.launchers import read_launch
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.commands.launchers.surroundings import read_surroundings
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.settings import Note, Setting
from preflight.records.source import Source
from preflight.records.spec import JobSpec

MAX_LAUNCHES = 8

_PATHS = ("train.output_dir", "dataset.path")  # launches that differ only in these need the same
_GIVE_THE_COMMAND = "add the line that starts the training: preflight ... -- torchrun ..."
_CHECK_THE_PATH = "check the path and the working directory"


def read_shell_script(path: str, text: str, scope: Scope) -> JobSpec:
    """Read a script given with `--config`, whose own arguments we are not told."""
    command = Command((), scope._replace(file=path, folders=("", os.path.dirname(path))))
    is_batch = sbatch.has_directives(text)
    script = ShellScript(sbatch.submitted(command, text, None) if is_batch else command, text, None)
    spec, is_found = _read(lambda search: search.script(script), command)
    if not is_found and not is_batch and not spec.scheduler and not spec.value("launch.env"):
        why = spec.notes[0].text if len(spec.notes) > 1 else "no line of this script starts Python or a launcher"
        raise InputError(f"{path}: this is not a training config: {why}")
    return merge(JobSpec(sources=(Source("command", path),)), spec)


def read_shell_command(command: Command) -> JobSpec:
    """Read `bash -c ...`, `./train.sh 8` or `sbatch job.sh`."""
    return _read(lambda search: search.command(command), command)[0]


def _read(start: Callable[[LaunchSearch], None], outer: Command) -> tuple[JobSpec, bool]:
    """The job, and whether a launch command was found."""
    hopeful = LaunchSearch(is_strict=False)
    start(hopeful)
    notes = tuple(dict.fromkeys(hopeful.notes))[:5]
    if not (best := hopeful.best()):
        name = outer.scope.file or " ".join(outer.words[:2])[:60]
        missing = Note(
            f"{name}: no launch command was found in it", _GIVE_THE_COMMAND, "launch.launcher", is_undecided=True
        )
        if hopeful.unread:
            missing, notes = missing._replace(text=hopeful.unread.text, fix=_CHECK_THE_PATH), ()
        surroundings = read_surroundings(_without_a_launch(hopeful) or outer)
        return merge(JobSpec(sources=(Source("command", name),), notes=(*notes, missing)), surroundings), False
    strict = hopeful
    if hopeful.run.met_doubt:
        start(strict := LaunchSearch(is_strict=True))
    findings = JobSpec(notes=tuple(note for note in notes if note.fix))
    return _read_launches(best, strict, findings), True


def _read_launches(launches: list[Candidate], strict: LaunchSearch, findings: JobSpec) -> JobSpec:
    """Return the first launch, holding those of the others that differ from it in a setting."""
    specs: list[JobSpec] = []
    seen = []
    last_turns = {launch.place: launch.turn for launch in launches}
    # Of a loop, the ends are likeliest to need the most.
    numbered = [(at, one) for at, one in enumerate(launches, start=1) if one.turn in (0, 1, last_turns[one.place])]
    chosen = numbered[:MAX_LAUNCHES]
    for number, launch in chosen:
        spec = _with_doubt(read_launch(launch.command), launch, strict)
        values = {key: setting.value for key, setting in spec.settings.items() if key not in _PATHS}
        if (values, spec.script) in seen:
            continue
        seen.append((values, spec.script))
        if len(launches) > 1:
            text = f"of {len(launches)} launch commands, this is number {number}: line {launch.place[-1].line}"
            unread = f"; only {len(chosen)} were read" if len(launches) > len(chosen) else ""
            spec = merge(spec, JobSpec(notes=(Note(launch.command.scope.located(text + unread)),)))
        specs.append(merge(spec, findings))
    return replace(specs[0], launch_count=len(launches), other_launches=tuple(specs[1:]))


def _with_doubt(spec: JobSpec, chosen: Candidate, strict: LaunchSearch) -> JobSpec:
    """Make a guess of what the strict pass does not find as well. A limit or a variable is never guessed."""
    twin = strict.twin_of(chosen)
    if twin is None:
        sure = JobSpec()
    elif strict.has_rival(twin):
        sure = read_surroundings(twin.command)
    elif (twin.command.words, twin.command.scope) == (chosen.command.words, chosen.command.scope):
        return spec
    else:
        sure = read_launch(twin.command)
    settings = {key: setting for key, setting in sure.settings.items() if _is_never_guessed(key)}
    for key, setting in spec.settings.items():
        if not _is_never_guessed(key):
            settings[key] = setting if _is_confirmed(setting, sure.settings.get(key)) else _as_guess(setting)
    wrapper = spec.python_wrapper or (None if twin and sure.python == spec.python else "a condition")
    script, allocation = spec.script, spec.allocation
    if script and script != sure.script:
        script = script._replace(is_launch_certain=False)
    if allocation and allocation != sure.allocation:
        allocation = sure.allocation
    exported = {name: text if sure.exported.get(name) == text else "$?" for name, text in spec.exported.items()}
    spec = replace(spec, exported=exported)
    return replace(spec, settings=settings, python_wrapper=wrapper, script=script, allocation=allocation)


def _is_never_guessed(key: str) -> bool:
    return key in ("launch.env", "launch.unset") or key.startswith("resources.")


def _is_confirmed(setting: Setting, sure: Setting | None) -> bool:
    if setting.origin == "default":
        return True
    return sure is not None and sure.value == setting.value and sure.origin == setting.origin


def _as_guess(setting: Setting) -> Setting:
    return setting._replace(origin="guessed")


def _without_a_launch(search: LaunchSearch) -> Command | None:
    return search.last if search.last and search.last.request.scheduler else search.submission or search.last
