"""Reading a launch command, which may be a shell that runs a script that holds another."""

from collections.abc import Sequence

from preflight.job.commands.launchers import read_launch
from preflight.job.commands.launchers.prefixes import Command
from preflight.job.commands.launchers.recognise import find_program, runs_a_shell
from preflight.job.scope import Scope
from preflight.records.spec import JobSpec


def read_command(words: Sequence[str], scope: Scope) -> JobSpec:
    """Return the job that these words would start."""
    command = find_program(Command(tuple(words), scope))
    if not runs_a_shell(command):
        return read_launch(command)
    from preflight.job.commands.jobscripts import read_shell_command

    return read_shell_command(command)
