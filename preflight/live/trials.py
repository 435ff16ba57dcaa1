"""Running the tests of `agent.py` side by side, and saying how each one ended."""

import os
import re
import signal
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import psutil

from preflight.process import Ending, RunningCommand
from preflight.records.errors import InputError
from preflight.records.live import Outcome

AGENT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "agent.py")
POLL_SECONDS = 0.05
GRACE_SECONDS = 3.0  # for a hung child to print its stack, or an ending one to end
EVIDENCE_LINES = 5
LINE_LENGTH = 400


class Trial(NamedTuple):
    """One process: the test's function in the agent, and its arguments."""

    test: str
    subject: str
    arguments: Mapping[str, Any]
    env: Mapping[str, str] = {}


class TrialResult(NamedTuple):
    """How a trial ended."""

    outcome: Outcome
    gpus: int = 0  # how many torch sees, if the test asked


class TrialRunner(NamedTuple):
    """Runs trials with the job's interpreter and variables."""

    python: str
    env: Mapping[str, str]
    seconds: float
    is_cancelled: Callable[[], bool] = lambda: False  # the all-reduce has failed on another node

    def run(self, trials: Sequence[Trial], together: bool = False) -> list[TrialResult]:
        """Run the trials side by side. If they work `together`, the first failure stops the rest, as skipped."""
        with ExitStack() as stack:
            try:
                children = [self._start(trial, stack) for trial in trials]
            except (InputError, OSError) as error:
                return [TrialResult(Outcome(trial.test, trial.subject, "error", str(error))) for trial in trials]
            timed_out = self._watch(children, together)
            unfinished = [child for child in children if not _is_over(child)]
            if timed_out:
                _ask_for_stacks(unfinished)
            # One that has answered ends by itself, and only then removes its semaphores and temporary files.
            _wait_for([child for child in children if child.results()], _has_ended)
            return [
                self._result(trial, child.wait(0), child in unfinished, timed_out)
                for trial, child in zip(trials, children, strict=True)
            ]

    def _start(self, trial: Trial, stack: ExitStack) -> RunningCommand:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="preflight-"))
        argument, env = {"test": trial.test, "with": trial.arguments}, {**os.environ, **self.env, **trial.env}
        return stack.enter_context(RunningCommand([self.python, AGENT, folder], folder, argument, env))

    def _watch(self, children: Sequence[RunningCommand], together: bool) -> bool:
        """Waits for the children, and says whether the time ran out."""
        deadline = time.monotonic() + self.seconds
        while time.monotonic() < deadline:
            over = [child for child in children if _is_over(child)]
            if len(over) == len(children):
                return False
            if together and (not all(map(_succeeded, over)) or self.is_cancelled()):
                _wait_for(children, _is_over)
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _result(self, trial: Trial, ending: Ending, unfinished: bool, timed_out: bool) -> TrialResult:
        about, evidence = (trial.test, trial.subject), _evidence(ending.output)
        if unfinished and timed_out:
            return TrialResult(Outcome(*about, "hang", f"no answer in {self.seconds:g} s", evidence))
        if ending.results:
            result = ending.results[0]
            message, *more = _lines(result.get("message", "")) or [""]
            outcome = Outcome(*about, result["state"], message, (*more[-EVIDENCE_LINES:], *evidence))
            return TrialResult(outcome if outcome.is_broken else outcome._replace(evidence=()), result.get("gpus", 0))
        if unfinished:
            return TrialResult(Outcome(*about, "skipped", "stopped when another rank failed"))
        cause = f"killed by {ending.signal}" if ending.signal else f"exit code {ending.code}"
        return TrialResult(Outcome(*about, "crash", cause, evidence))


def _is_over(child: RunningCommand) -> bool:
    return _has_ended(child) or bool(child.results())


def _has_ended(child: RunningCommand) -> bool:
    return not child.is_running


def _succeeded(child: RunningCommand) -> bool:
    return any(result["state"] == "ok" for result in child.results())


def _wait_for(children: Sequence[RunningCommand], is_done: Callable[[RunningCommand], bool]) -> None:
    deadline = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < deadline and not all(map(is_done, children)):
        time.sleep(POLL_SECONDS)


def _ask_for_stacks(children: Sequence[RunningCommand]) -> None:
    """The agent's fault handler answers SIGABRT with the line that it is stuck on."""
    for child in children:
        with suppress(psutil.Error, ValueError):  # Windows cannot send it
            child.processes()[0].send_signal(signal.SIGABRT)
    _wait_for(children, _is_over)


def _lines(text: str) -> list[str]:
    return [line.strip()[:LINE_LENGTH] for line in text.splitlines() if line.strip()]


def _evidence(output: str) -> tuple[str, ...]:
    """The innermost line of the fault handler's stack that is not ours or Python's, then the last output."""
    printed, _, stack = output.partition("Fatal Python error:")
    ours = ("<frozen", AGENT)
    frames = [
        f"at {path}:{line}"
        for path, line in re.findall(r'File "(.+)", line (\d+) in', stack)
        if not path.startswith(ours) and "importlib" not in path
    ]
    last = [line for line in _lines(printed) if not line.startswith("frame #")][-EVIDENCE_LINES:]
    return (*frames[:1], *last)
