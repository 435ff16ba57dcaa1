"""One line on a terminal's stderr that says what is taking so long. A quick run never shows it."""

import shutil
import sys
import threading
import time
from itertools import cycle

from preflight.render.stream import is_unicode, printable, write_raw

QUIET_SECONDS = 0.7
FRAME_SECONDS = 0.1


class Progress:
    """A line on the terminal that names the step that is taking long."""

    def __init__(self) -> None:
        self._step = ""
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._spin, daemon=True)

    def say(self, step: str) -> None:
        self._step = step

    def __enter__(self) -> "Progress":
        if sys.stderr and sys.stderr.isatty():
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    def _spin(self) -> None:
        started, stream = time.monotonic(), sys.stderr
        if self._done.wait(QUIET_SECONDS):
            return
        width = shutil.get_terminal_size().columns - 1
        for frame in cycle("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏" if is_unicode(stream) else "|/-\\"):
            line = f"{frame} {printable(self._step, stream)} ({time.monotonic() - started:.0f} s)"
            write_raw(stream, "\r" + line[:width].ljust(width))
            if self._done.wait(FRAME_SECONDS):
                break
        write_raw(stream, "\r" + " " * width + "\r")
