"""The `preflight` command."""

import atexit
import gc
import os
import sys
from contextlib import suppress

from preflight import cli


def main() -> int:
    """Run the command line, and return its exit code."""
    # Collecting garbage during the imports and again at exit finds nothing, and takes a tenth of a check.
    gc.set_threshold(100_000)
    code = cli.main()
    gc.freeze()
    if not atexit._ncallbacks():  # no plugin ran, and nothing has asked to clean up
        _exit_at_once(code)
    return code


def _exit_at_once(code: int) -> None:
    """End the process without taking its 300 modules apart, one object at a time."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # it may be closed
            stream.flush()
    os._exit(code)


if __name__ == "__main__":
    raise SystemExit(main())
