"""The script that a child runs: `python start.py AGENT FOLDER`. The folder holds its argument and its results."""

from __future__ import annotations

import os
import sys

HERE = os.path.dirname(os.path.realpath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != HERE]  # or our names would hide the user's

PACKAGE = "_preflight_agents"
PR_SET_PDEATHSIG = 1


def register_package() -> None:
    """Make this folder importable under a private name. A spawned process gets here too, as it imports `__main__`."""
    import types

    package = types.ModuleType(PACKAGE)
    package.__path__ = [HERE]
    sys.modules[PACKAGE] = package


def leave_nothing_behind() -> None:
    """No core file after a crash, and no orphan if preflight itself is killed."""
    if sys.platform == "linux":
        import contextlib
        import resource
        import signal

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def main(agent: str, folder: str) -> None:
    import importlib
    import json

    def send(result: object) -> None:
        with open(os.path.join(folder, "results"), "ab", buffering=0) as results:
            results.write(json.dumps(result).encode() + b"\n")

    leave_nothing_behind()
    with open(os.path.join(folder, "argument"), encoding="utf-8") as file:
        argument = json.load(file)
    importlib.import_module(f"{PACKAGE}.{agent}").main(argument, send)


register_package()
if __name__ == "__main__":
    main(*sys.argv[1:])
