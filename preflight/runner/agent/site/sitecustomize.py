"""Starts the agent in any Python that has this folder on its path, then runs the `sitecustomize` that it hides."""

import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
PREFLIGHT = os.path.dirname(os.path.dirname(os.path.dirname(HERE)))
PACKAGE = "_preflight"
KEPT = "PREFLIGHT_KEPT_"  # see native/python_path.c
LEAST_PYTHON = (3, 8)  # a job script may also run an old system Python


def _start() -> None:
    import importlib
    import types

    # Under a name of its own, since the job may import another release of preflight.
    sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
    sys.modules[PACKAGE].__path__ = [PREFLIGHT]
    importlib.import_module(PACKAGE + ".runner.agent.start").start()


def _give_back_variables() -> None:
    for name in [name for name in os.environ if name.startswith(KEPT)]:
        os.environ[name[len(KEPT) :]] = os.environ.pop(name)


def _run_hidden_module() -> None:
    import importlib.machinery
    import importlib.util

    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
_give_back_variables()
if sys.version_info >= LEAST_PYTHON and "PREFLIGHT_RUN" in os.environ:
    _start()
_run_hidden_module()
