"""Estimates: a range, and the named terms behind it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from preflight.records.units import size_text


class Term(NamedTuple):
    name: str  # `dataset cache`
    low: int
    expected: int
    high: int
    formula: str = ""  # `6 ranks × 86.7 GiB`
    measured: bool = False

    @classmethod
    def of(cls, name: str, size: float, formula: str = "", low: float = 1.0, high: float = 1.0) -> Term:
        """`low` and `high` are factors of `size`."""
        return cls(name, round(size * low), round(size), round(size * high), formula)

    @property
    def arithmetic(self) -> str:
        if not self.expected:
            return f"{self.name}: perhaps up to {size_text(self.high)}"
        sum_text = f"{self.formula} = {size_text(self.expected)}" if self.formula else size_text(self.expected)
        return f"{self.name}: {sum_text}{' (measured)' if self.measured else ''}"


class Gap(NamedTuple):
    """Something that the job describes and we could not size."""

    what: str  # `activations`
    cure: str  # `set train.seq_len`


@dataclass(frozen=True)
class Estimate:
    """A peak in bytes, as a range."""

    low: int  # resident for certain
    expected: int
    high: int | None  # None while there is a gap
    phase: str
    terms: tuple[Term, ...]  # of the phase with the largest expected size
    gaps: tuple[Gap, ...] = ()
    uncounted: tuple[str, ...] = ()  # what the job does not describe: `the dataset`
    allocated: int | None = None  # GPU only: predicts torch.cuda.max_memory_allocated()
    reserved: int | None = None  # GPU only: predicts torch.cuda.max_memory_reserved()
    parameters: int | None = None  # GPU only: of the base model
    is_guess: bool = False  # the model's size is one, so the need may as well be smaller

    @property
    def sized_high(self) -> int:
        """The upper bound of all that could be sized: `high`, gaps aside."""
        return sum(term.high for term in self.terms) if self.high is None else self.high

    @property
    def need_text(self) -> str:
        if not self.expected and self.high:
            return f"at most {size_text(self.high)}"
        return f"{'about ' if self.is_guess else 'at least ' if self.gaps else ''}{size_text(self.expected)}"

    @classmethod
    def peak(
        cls, phases: Mapping[str, Iterable[Term]], gaps: Iterable[Gap] = (), uncounted: Iterable[str] = ()
    ) -> Estimate:
        """Each bound is that of its own largest phase."""
        terms = {phase: tuple(term for term in terms if term.high) for phase, terms in phases.items()}
        phase = max(terms, key=lambda name: sum(term.expected for term in terms[name]))
        gaps = tuple(gaps)
        return cls(
            low=max(sum(term.low for term in held) for held in terms.values()),
            expected=sum(term.expected for term in terms[phase]),
            high=None if gaps else max(sum(term.high for term in held) for held in terms.values()),
            phase=phase,
            terms=terms[phase],
            gaps=gaps,
            uncounted=tuple(uncounted),
        )


class Estimates(NamedTuple):
    """None is an estimate that cannot be made."""

    host: Estimate | None = None  # per node
    shm: Estimate | None = None  # per node
    gpu: Estimate | None = None  # per GPU
    checkpoint: Estimate | None = None  # one saved checkpoint on disk, optimizer state included
