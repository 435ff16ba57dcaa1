"""Choosing the environment that the job will run in."""

import os
import sys
from collections.abc import Mapping

from preflight.machine.software.environment import Environment, read_environment
from preflight.machine.software.interpreter import find_interpreter
from preflight.machine.target import Target
from preflight.records.errors import InputError


def choose_environment(target: Target, environ: Mapping[str, str]) -> tuple[Environment, bool]:
    """The environment, and whether it is only a guess."""
    spec = target.spec
    if target.python:
        python = find_interpreter(target.python, target.environ, may_run=True)
        if not python:
            raise InputError(
                f"--python {target.python}: no Python interpreter there; name one, such as .venv/bin/python"
            )
        return _read(python, environ), False
    if spec.local_rank is not None and "torch" in sys.modules:  # the training script itself has called us
        return _read(sys.executable, environ), False
    if spec.python:
        # A job file can name any program, so only what the user's own PATH leads to is ever run.
        may_run = os.sep not in spec.python and environ.get("PATH") == target.environ.get("PATH")
        if python := find_interpreter(spec.python, environ, may_run):
            return _read(python, environ), bool(spec.python_wrapper)
    own = _read(sys.executable, environ)
    if own.package("torch"):
        active = environ.get("VIRTUAL_ENV") or environ.get("CONDA_PREFIX") or own.prefix
        in_another = os.path.realpath(active) != os.path.realpath(own.prefix)
        return own, in_another or bool(spec.python or spec.python_wrapper)
    found = (find_interpreter(name, target.environ, may_run=True) for name in ("python", "python3"))
    python = next(filter(None, found), sys.executable)
    on_path = own if python == sys.executable else _read(python, environ)
    return on_path, not on_path.package("torch") or bool(spec.python or spec.python_wrapper)


def _read(python: str, environ: Mapping[str, str]) -> Environment:
    is_ours = os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.samefile(python, sys.executable)
    added = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]  # as Nix's wrappers do
    return read_environment(python, environ, added if is_ours else [])
