"""Running a command or one of our agents, hearing what it reports, and leaving no process behind."""

import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import psutil

from preflight.inputs.files import reason
from preflight.records.errors import InputError
from preflight.records.units import KiB

MARK = "PREFLIGHT_CHILD"  # inherited, so it finds a descendant that left the process group and lost its parent
TAIL_BYTES = 16 * KiB
DYING_SECONDS = 5.0

_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]


class Ending(NamedTuple):
    """How a command ended, and what it left."""

    results: tuple[dict[str, Any], ...]  # all that the agent sent, even if it died later
    code: int | None  # None if a signal or the time limit ended it
    signal: str | None  # `SIGSEGV`; never one that we sent
    timed_out: bool
    output: str  # the tail of its stderr and stdout

    @property
    def failure(self) -> str | None:
        """One line on what went wrong; None after a clean exit."""
        if self.timed_out:
            return "no answer within the time limit"
        if self.signal:
            return f"killed by {self.signal}"
        if self.code == 0:
            return None
        lines = self.output.strip().splitlines()
        return lines[-1].strip() if lines else f"exit code {self.code}"


class RunningCommand:
    """A command that runs while the `with` block does. Several can run side by side, as ranks do.

    It finds `argument` as JSON in `folder`, and appends its results to a file there. `env` is its whole environment.
    Raises InputError if it cannot be started.
    """

    def __init__(self, command: Sequence[str], folder: str, argument: Any, env: Mapping[str, str]) -> None:
        self._command = command
        self._folder = folder
        self._argument = argument
        self._env = env
        self._tail = b""
        self._results: list[dict[str, Any]] = []
        self._unfinished_line = b""
        self._seen: set[psutil.Process] = set()
        self._stopped = False
        self.before_killing: Callable[[], None] = lambda: None  # it runs once, however the block is left

    def __enter__(self) -> "RunningCommand":
        with ExitStack() as stack:
            stack.enter_context(_handling(_ENDING_SIGNALS, _exit))
            try:
                self._start(stack)
            except OSError as error:
                raise InputError(f"{self._command[0]}: cannot be started: {reason(error)}; see --python") from None
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def _start(self, stack: ExitStack) -> None:
        with open(os.path.join(self._folder, "argument"), "w", encoding="utf-8") as file:
            json.dump(self._argument, file)
        self._results_file = stack.enter_context(open(os.path.join(self._folder, "results"), "x+b", buffering=0))  # noqa: SIM115
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PYTHONUNBUFFERED": "1", **self._env, MARK: self._folder},
            start_new_session=True,
            bufsize=0,
        )
        self.pid = self._process.pid
        self._reader = threading.Thread(target=self._keep_tail, daemon=True)
        self._root = psutil.Process(self.pid)
        stack.callback(self.stop)
        self._reader.start()

    def _keep_tail(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            while chunk := output.read(TAIL_BYTES):
                self._tail = (self._tail + chunk)[-TAIL_BYTES:]

    @property
    def is_running(self) -> bool:
        """Whether the command itself has yet to end."""
        return self._process.poll() is None

    def results(self) -> tuple[dict[str, Any], ...]:
        """Return all that has been sent so far."""
        *lines, self._unfinished_line = (self._unfinished_line + self._results_file.read()).split(b"\n")
        self._results += map(json.loads, lines)
        return tuple(self._results)

    def processes(self) -> list[psutil.Process]:
        """Return the child, then its living descendants."""
        with suppress(psutil.Error):
            self._seen.update(self._root.children(recursive=True))
        self._seen = {process for process in self._seen if process.is_running()}
        return [self._root, *self._seen]

    def wait(self, seconds: float) -> Ending:
        """Give it this much longer, then end whatever is left."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(seconds, 0))
        status = self._process.poll()
        self.stop()
        killed = status is not None and status < 0
        return Ending(
            results=self.results(),
            code=None if killed else status,
            signal=signal_name(-status) if status and killed else None,
            timed_out=status is None,
            output=self._tail.decode(errors="replace"),
        )

    def stop(self) -> None:
        """Kill the child and all that it started. A second Ctrl-C cannot interrupt this."""
        if self._stopped:
            return
        with _handling([signal.SIGINT, *_ENDING_SIGNALS], signal.SIG_IGN):
            self._stopped = True
            self.freeze()
            try:
                self.before_killing()
            finally:
                self._kill()

    def freeze(self) -> None:
        """Keep its processes from taking more memory or starting others. Any thread may call this."""
        with suppress(OSError, AttributeError):  # Windows has no process groups
            os.killpg(self._process.pid, signal.SIGSTOP)
        for process in tuple(self._seen):  # some launchers give each rank a group of its own
            with suppress(psutil.Error):
                process.suspend()

    def _kill(self) -> None:
        family = self.processes()
        with suppress(OSError, AttributeError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in (*family, *self._strays()):
            with suppress(psutil.Error):
                process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(DYING_SECONDS)
        self._reader.join(DYING_SECONDS)  # the pipe closes when the last of them is gone

    def _strays(self) -> Iterator[psutil.Process]:
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.create_time() >= self._root.create_time() and process.environ().get(MARK) == self._folder:
                    yield process


def signal_name(number: int) -> str:
    """Return a name such as `SIGSEGV`."""
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _exit(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)


@contextmanager
def _handling(numbers: Sequence[int], handler: Any) -> Iterator[None]:
    """Only the main thread may handle signals, and one that is ignored, as under `nohup`, stays ignored."""
    is_main = threading.current_thread() is threading.main_thread()
    handled = [number for number in numbers if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    earlier = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, old in earlier.items():
            signal.signal(number, old)
