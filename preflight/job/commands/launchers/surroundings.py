"""What a command's prefixes and job script add: requests, variables, and the Python environment."""

import os
import shutil
from dataclasses import replace
from itertools import takewhile

from preflight.job.commands.launchers.prefixes import Command
from preflight.job.merge import merge
from preflight.job.scope import is_unresolved
from preflight.machine.environment import matters
from preflight.records.spec import JobSpec, Setting


def read_surroundings(command: Command, names_python: bool = False) -> JobSpec:
    """`names_python`: the first word is an interpreter, or a launcher that is installed beside one."""
    scope = command.scope
    variables = {
        name: value for name, value in scope.exported.items() if matters(name, value) and not is_unresolved(value)
    }
    settings = (
        {"launch.env": Setting(variables, "stated", scope.source("" if scope.file else "the launch command"))}
        if variables
        else {}
    )
    folders = tuple(folder for folder in scope.folders if folder)
    return merge(command.request, replace(_environment(command, names_python), settings=settings, folders=folders))


def _environment(command: Command, names_python: bool) -> JobSpec:
    """The interpreter or launcher, or else what hides it from us."""
    scope, word = command.scope, command.words[0] if command.words else ""
    if command.wrapper or scope.in_container or not names_python:
        return JobSpec(python_wrapper=scope.python_wrapper)
    if is_unresolved(word):
        return JobSpec(python_wrapper=word)
    if os.sep in word:
        return JobSpec(python=scope.find(word) or word)
    if scope.python_wrapper or "PATH" not in scope.exported:
        return JobSpec(python=word, python_wrapper=scope.python_wrapper)
    known = os.pathsep.join(
        takewhile(lambda folder: not is_unresolved(folder), scope.exported["PATH"].split(os.pathsep))
    )
    found = shutil.which(word, path=known) if scope.is_local and known else None
    return JobSpec(python=found or word, python_wrapper=None if found else "PATH")
