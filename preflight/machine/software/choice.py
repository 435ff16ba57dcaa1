"""Choosing the environment that the job will run in."""

import os
import sys
from collections.abc import Mapping

from preflight.machine.software.environment import Environment, read_environment
from preflight.machine.software.interpreter import find_interpreter
from preflight.machine.target import Target
from preflight.records.errors import InputError


def choose_environment(target: Target, environ: Mapping[str, str]) -> tuple[Environment, bool]:
    """Return the job's environment, and whether it is only a guess. No program that the job names is run."""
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
    if spec.python and (python := find_interpreter(spec.python, environ, may_run=False)):
        return _read(python, environ), bool(spec.python_wrapper)
    names_another = bool(spec.python or spec.python_wrapper)
    own = _read(sys.executable, environ)
    if own.package("torch"):
        active = environ.get("VIRTUAL_ENV") or environ.get("CONDA_PREFIX") or own.prefix
        return own, names_another or os.path.realpath(active) != os.path.realpath(own.prefix)
    on_path = _on_path(target.environ)
    environment = _read(on_path, environ) if on_path else own
    return environment, names_another or not environment.package("torch")


def _on_path(environ: Mapping[str, str]) -> str | None:
    """Find the user's own Python. This PATH is theirs, and not the job's, so a shim on it may be asked."""
    python = find_interpreter("python", environ, may_run=True)
    return python or find_interpreter("python3", environ, may_run=True)


def _read(python: str, environ: Mapping[str, str]) -> Environment:
    is_ours = os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.samefile(python, sys.executable)
    added = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]  # as Nix's wrappers do
    return read_environment(python, environ, added if is_ours else [])
