"""Running `query.py` in a child process.

A thread would not do: a call that hangs in the kernel cannot be killed and keeps its process from ever exiting, and a
crash in the driver would be ours. It also leaves NVML untouched in a training script that calls us.
"""

import marshal
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

ANSWER_SECONDS = 60.0  # a healthy driver needs under a second, but 25 for eight cards without persistence mode
SLOW_SECONDS = 3.0
KILL_SECONDS = 0.5
ANSWER = "answer: "  # starts such a line of `query.py`; the driver may print lines too


class Answers(NamedTuple):
    """What NVML said of the system and of each GPU."""

    system: dict[str, Any]
    gpus: Mapping[int, dict[str, Any]]
    problem: str | None = None  # hung or unreadable
    detail: str | None = None
    is_slow: bool = False


class Survey:
    """Starts at once, so that the child can load NVML while we do other work."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        script = os.path.join(os.path.dirname(__file__), "query.py")
        command = [sys.executable or "", "-I", "-S", script, *(folder for folder in sys.path if os.path.isabs(folder))]
        self._child: subprocess.Popen[bytes] | OSError
        try:
            self._child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environ
            )
        except OSError as error:
            self._child = error

    def abandon(self) -> None:
        """End the child without its answers."""
        if not isinstance(self._child, OSError):
            self._child.kill()
            with suppress(subprocess.TimeoutExpired):
                self._child.communicate(timeout=KILL_SECONDS)

    def answers(self, seconds: float) -> Answers:
        """Wait this long for the child, and return what it has said by then."""
        child = self._child
        if isinstance(child, OSError):
            return Answers({}, {}, "unreadable", f"no process could be started: {child.strerror}")
        started = time.monotonic()
        try:
            output, hung = child.communicate(timeout=seconds)[0], False
        except subprocess.TimeoutExpired as late:
            output, hung = late.output or b"", True
            self.abandon()
        lines = [line for line in output.decode(errors="replace").splitlines() if line]
        answers = _parsed(lines)
        if "done" in answers.system:
            return answers._replace(is_slow=time.monotonic() - started > SLOW_SECONDS)
        last = lines[-1][:200] if lines else "loading NVML"
        if hung:
            return answers._replace(problem="hung", detail=f"{last} gave no answer in {seconds:g} s")
        ending = f"signal {-child.returncode}" if child.returncode < 0 else f"exit code {child.returncode}"
        return answers._replace(problem="unreadable", detail=f"{last} ({ending})")


def _parsed(lines: list[str]) -> Answers:
    found: defaultdict[Any, dict[str, Any]] = defaultdict(dict)
    for line in lines:
        if line.startswith(ANSWER):
            with suppress(ValueError, EOFError, TypeError):  # a crash may have cut it short
                gpu, key, value = marshal.loads(bytes.fromhex(line.removeprefix(ANSWER)))
                found[gpu][key] = value
    return Answers(found.pop(None, {}), found)
