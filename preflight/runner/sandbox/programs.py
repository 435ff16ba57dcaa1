"""Programs that stand in, on the job's PATH, for those that would start it on other machines."""

import json
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress

from preflight.runner.agent import ranks
from preflight.runner.agent.channel import FOLDER, RANK, in_folder
from preflight.runner.agent.fence import HELD, Fence
from preflight.runner.spec import RankLayout

_MPI = ("mpirun", "mpiexec")
NAMES = ("srun", "sbatch", "scontrol", *_MPI)
_IN_BATCH_JOB = "PREFLIGHT_BATCH_JOB"
_TASKS_FILE = "tasks"
_HEADER_BYTES = 8192


def write(folder: str, layout: RankLayout) -> str:
    """Write the stand-ins under `folder`, and return the folder to put first on PATH."""
    programs = os.path.join(folder, "bin")
    os.mkdir(programs)
    for name in NAMES:
        with open(os.path.join(programs, name), "w", encoding="utf-8") as file:
            file.write(f"#!/bin/sh\n{_shell_line(name)}\n")
            os.fchmod(file.fileno(), 0o700)
    with open(os.path.join(folder, _TASKS_FILE), "w", encoding="utf-8") as file:
        json.dump(layout, file)
    return programs


def _shell_line(name: str) -> str:
    if name == "scontrol":  # job scripts ask it for the first node's name
        return "echo localhost"
    return f'exec {shlex.quote(sys.executable)} -m {__name__} {name} "$@"'


def _main(name: str, words: Sequence[str]) -> int | str:
    """Return an exit code, or the message with which to fail."""
    if name == "sbatch" and _is_inside_a_job(words):
        return _pretend_to_submit(words)
    command = _inner_command(name, words)
    if not command:
        return f"preflight measure found no command after {name}; give it the line that starts the script"
    with open(in_folder(_TASKS_FILE), encoding="utf-8") as file:
        launcher, nproc, nnodes = json.load(file)
    kind = "mpirun" if name in _MPI else name
    try:
        if kind in ("ranks", launcher):
            return ranks.run(command, kind, nproc, nnodes)
        os.execvp(command[0], command)  # one task on each node, which runs a launcher of its own
    except OSError as error:
        return f"{command[0]}: {error.strerror}"


def _is_inside_a_job(words: Sequence[str]) -> bool:
    """What a job submits, such as its own successor, is another job."""
    import psutil

    if _IN_BATCH_JOB in os.environ or RANK in os.environ:
        return True
    for parent in psutil.Process().parents():
        with suppress(psutil.Error, OSError, StopIteration):
            if FOLDER not in parent.environ():  # it is preflight
                return False
            script = next(word for word in parent.cmdline()[1:] if not word.startswith("-"))
            with open(script, "rb") as file:
                if b"\n#SBATCH" in file.read(_HEADER_BYTES) or os.path.basename(script) in map(os.path.basename, words):
                    return True
    return False


def _pretend_to_submit(words: Sequence[str]) -> int:
    if fence := Fence.around_this_process():
        fence.append(HELD, f"job {next(filter(os.path.isfile, words), 'a job')}")
    print("0" if "--parsable" in words else "Submitted batch job 0")
    return 0


def _inner_command(name: str, words: Sequence[str]) -> list[str]:
    from preflight.job.commands.launchers.prefixes import Command, without_prefix
    from preflight.job.scope import Scope

    if name == "ranks":
        return list(words)
    if name == "sbatch":
        os.environ[_IN_BATCH_JOB] = "1"
        script = next((at for at, word in enumerate(words) if os.path.isfile(word) and _is_script(word)), None)
        return [] if script is None else ["bash", *words[script:]]
    inner = without_prefix(Command((name, *words), Scope.of_this_host()))
    if inner is None:
        return []
    os.environ.update(inner.scope.exported)
    return list(inner.words)


def _is_script(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1], sys.argv[2:]))
