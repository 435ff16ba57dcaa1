"""The `preflight` command."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from preflight import cli


def main() -> int:
    """Run the command line, and return its exit code."""
    # Collecting garbage during the imports and again at exit finds nothing, and takes a tenth of a check.
    gc.set_threshold(100_000)
    _import_dataclasses()
    code = cli.main()
    gc.freeze()
    if not atexit._ncallbacks():  # no plugin ran, and nothing has asked to clean up
        _exit_at_once(code)
    return code


def _import_dataclasses() -> None:
    """Import it, but leave `inspect` until it is used. Before Python 3.12, only a class without a docstring uses it."""
    if "inspect" in sys.modules:
        return
    on_demand = sys.modules["inspect"] = ModuleType("inspect")
    vars(on_demand)["__getattr__"] = lambda name: getattr(import_module("inspect"), name)
    import_module("dataclasses")
    del sys.modules["inspect"]  # everything else imports the real one


def _exit_at_once(code: int) -> None:
    """End the process without taking its 300 modules apart, one object at a time."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # it may be closed
            stream.flush()
    os._exit(code)


if __name__ == "__main__":
    raise SystemExit(main())
