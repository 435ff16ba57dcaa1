"""Turning the values of a script's calls into settings."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from preflight.job.builder import JobBuilder
from preflight.job.scope import is_unresolved
from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import CERTAIN, LIKELY, External, Value, plain
from preflight.job.script.start import Topology
from preflight.job.values import parse_value
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.source import Source

_DTYPES = {"half": "float16", "float": "float32", "fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}


@dataclass
class ScriptBuilder(JobBuilder):
    """A builder that reads the calls of a script."""

    trace: ScriptTrace = field(default_factory=ScriptTrace)

    def show(self, key: str, value: Any, call: LibraryCall, is_sure: bool = True) -> None:
        """Set a key to what a call shows by being made."""
        self.put(key, value, call.place, "stated" if is_sure and call.certainty == CERTAIN else "guessed")

    def take(
        self, key: str, call: LibraryCall, keyword: str, position: int | None = None, is_sure: bool = True
    ) -> bool:
        """Set a key to an argument of a call, and say whether that was known."""
        return self.take_value(key, call, call.argument(keyword, position), keyword, is_sure)

    def take_value(self, key: str, call: LibraryCall, value: Value | None, keyword: str, is_sure: bool = True) -> bool:
        """Set a key to a value that a call is given as `keyword`, and say whether that was known."""
        known = plain(value) if value else None
        if not known or known.is_unknown or known.held is None or is_unresolved(str(known.held)):
            return False
        try:
            parsed = parse_value(key, known.held)
        except ValueError:
            return False
        is_stated = is_sure and min(call.certainty, known.certainty) == CERTAIN
        self.put(key, parsed, self.source_of(call, known, keyword), "stated" if is_stated else "guessed")
        if isinstance(parsed, int):
            self.spellings[key] = spelling_of(call, known, keyword)
        if formula := known.formula:
            self.revise(key, lambda job, machine: _for_machine(key, formula, job, machine))
        return True

    def source_of(self, call: LibraryCall, value: Value, keyword: str) -> Source:
        """Return the flag that gave a value, or else the line of the call."""
        if value.flag and value.flag.is_given:
            source = self.scope.source(value.flag.name)
            return source if value.flag.is_exact else source.with_remark(f"as {call.place} uses it")
        name = f"the default of {value.flag.name}" if value.flag and value.flag.is_exact else keyword
        return Source("script", name, call.place.file, call.place.line)


def spelling_of(call: LibraryCall, value: Value, keyword: str) -> Callable[[Any, Job], str]:
    """Return how to change a value: by the flag that holds it, or else in the call itself."""
    flag = value.flag
    if flag and flag.is_exact and not isinstance(value.held, bool):
        return lambda new, job: f"{flag.name} {new}"
    if flag and (formula := value.formula) and flag.value:
        return lambda new, job: _scaled(flag.name, flag.value, formula, new, job)
    return lambda new, job: f"{keyword}={new!r}  # {call.last_name}(...) at {call.place}"


def _scaled(flag: str, total: Any, formula: Callable[[Topology], Any], share: Any, job: Job) -> str:
    """Write a flag that the script divides among its ranks."""
    with suppress(ArithmeticError, TypeError, ValueError):
        for ranks in (job.launch.nproc, job.world_size):
            if ranks > 1 and formula(Topology(job.launch.nproc, job.world_size)) in (
                total // ranks,
                -(-total // ranks),
            ):
                return f"{flag} {share * ranks}"
    return ""


def _for_machine(key: str, formula: Callable[[Topology], Any], job: Job, machine: Machine) -> Any:
    gpus = len(machine.visible_gpus or ()) or job.launch.nproc
    try:
        return parse_value(key, formula(Topology(gpus, job.world_size)))
    except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError):
        return job.value(key)


def dtype_of(value: Value | None) -> str | None:
    """Return the name of `torch.bfloat16` or of `"bf16"`."""
    held = value.held if value else None
    name = held.name.removeprefix("torch.") if isinstance(held, External) else held
    name = _DTYPES.get(name, name) if isinstance(name, str) else None
    return name if name in ("float32", "float16", "bfloat16") else None


def is_on(call: LibraryCall, keyword: str, position: int | None = None, default: bool = False) -> bool:
    """Say whether a call is likely to be made with a switch on."""
    value = call.argument(keyword, position)
    return call.certainty >= LIKELY and (bool(value.held) if value and value.is_constant else default)
