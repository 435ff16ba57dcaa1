"""What a command's prefixes and job script add: requests, variables, and the Python environment."""

import os
import shutil
from dataclasses import replace
from itertools import takewhile

from preflight.job.commands.launchers.prefixes import Command
from preflight.job.merge import merge
from preflight.job.scope import is_unresolved
from preflight.job.variables import variable_settings
from preflight.records.spec import JobSpec


def read_surroundings(command: Command, names_python: bool = False) -> JobSpec:
    """Return what stands around the program.

    `names_python`: the first word is an interpreter, or a launcher that is installed beside one.
    """
    scope = command.scope
    changes: dict[str, str | None] = {**dict.fromkeys(sorted(scope.removed)), **scope.exported}
    settings = variable_settings(changes, scope.source("" if scope.file else "the launch command"))
    folders = tuple(folder for folder in scope.folders if folder)
    environment = _environment(command, names_python)
    around = replace(environment, settings=settings, folders=folders, exported=scope.exported, unseen=scope.unseen)
    return merge(command.request, around)


def _environment(command: Command, names_python: bool) -> JobSpec:
    """Return the interpreter or launcher, or else what hides it from us."""
    scope = command.scope
    if command.wrapper or scope.in_container or not names_python:
        return JobSpec(python_wrapper=scope.python_wrapper)
    word = command.words[0]
    if is_unresolved(word):
        return JobSpec(python_wrapper=word)
    if os.sep in word:
        return JobSpec(python=scope.find(word) or word, python_wrapper=scope.installer)
    if scope.python_wrapper or "PATH" not in scope.exported:
        return JobSpec(python=word, python_wrapper=scope.python_wrapper or scope.installer)
    known = takewhile(lambda folder: not is_unresolved(folder), scope.exported["PATH"].split(os.pathsep))
    if scope.is_local and (found := shutil.which(word, path=os.pathsep.join(known))):
        return JobSpec(python=found, python_wrapper=scope.installer)
    return JobSpec(python=word, python_wrapper="PATH")
