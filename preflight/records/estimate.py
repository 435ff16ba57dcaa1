"""Estimates: a range, and the named terms behind it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from preflight.records.record import record
from preflight.records.units import size_text

# `data` is the dataset and its batches. `overhead` is processes, libraries and the allocator's slack.
# `mixed` is several kinds at once, such as a measured peak.
Kind = Literal["weights", "gradients", "optimizer", "activations", "logits", "data", "overhead", "mixed"]
MODEL_KINDS: tuple[Kind, ...] = ("weights", "gradients", "optimizer", "activations", "logits", "mixed")

WIDE = 0.15  # of the expected peak: an unknown that moves it by more is worth naming


@dataclass(slots=True)  # never changed, but not frozen: that triples the cost of each, and a search makes thousands
class Range:
    """A quantity that is not known exactly. Ranges add, and multiply bound by bound."""

    low: float = 0
    expected: float = 0
    high: float = 0

    @classmethod
    def exact(cls, size: float) -> Range:
        """Return a range without doubt."""
        return cls(size, size, size)

    @classmethod
    def around(cls, size: float, low: float = 1.0, high: float = 1.0) -> Range:
        """Return a range whose bounds are these factors of `size`."""
        return cls(size * low, size, size * high)

    @classmethod
    def up_to(cls, size: float) -> Range:
        """Return the range of something that is probably not there."""
        return cls(0, 0, size)

    @classmethod
    def total(cls, ranges: Iterable[Range]) -> Range:
        """Add ranges up."""
        return sum(ranges, cls())

    @classmethod
    def largest(cls, ranges: Iterable[Range]) -> Range:
        """Return the largest of each bound."""
        low = expected = high = 0.0
        for one in ranges:
            low, expected, high = max(low, one.low), max(expected, one.expected), max(high, one.high)
        return cls(low, expected, high)

    def __add__(self, other: Range) -> Range:
        return Range(self.low + other.low, self.expected + other.expected, self.high + other.high)

    def __mul__(self, factor: Range | float) -> Range:
        if isinstance(factor, Range):
            return Range(self.low * factor.low, self.expected * factor.expected, self.high * factor.high)
        return Range(self.low * factor, self.expected * factor, self.high * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Range:
        return Range(self.low / divisor, self.expected / divisor, self.high / divisor)

    def uncertain(self) -> Range:
        """Return it as something that may not be there at all."""
        return Range(0, self.expected, self.high)


class Gap(NamedTuple):
    """Something about the job that we do not know, and how to tell us."""

    what: str  # `activations`
    cure: str = ""  # `set train.seq_len`; empty where only a measurement can tell
    key: str = ""  # the job key that alone would settle it


class Term(NamedTuple):
    """One named part of a peak, in bytes."""

    name: str  # `dataset cache`
    low: int
    expected: int
    high: int
    formula: str = ""  # `6 ranks × 86.7 GiB`
    measured: bool = False
    kind: Kind = "mixed"
    unknown: Gap | None = None  # what its range is owed to

    @classmethod
    def of(cls, name: str, kind: Kind, size: Range, formula: str = "", unknown: Gap | None = None) -> Term:
        """Make a term of a range, rounded to bytes."""
        return cls(name, round(size.low), round(size.expected), round(size.high), formula, False, kind, unknown)

    @property
    def size(self) -> Range:
        """Its three bounds, for arithmetic."""
        return Range(self.low, self.expected, self.high)

    def resized(self, size: Range) -> Term:
        """Return the same term with other bounds."""
        return self._replace(low=round(size.low), expected=round(size.expected), high=round(size.high))

    @property
    def arithmetic(self) -> str:
        """The line that shows how its expected size came about."""
        if not self.expected:
            return f"{self.name}: perhaps up to {size_text(self.high)}"
        text = size_text(self.expected)
        if self.formula:
            text = f"{self.formula} = {text}"
        if self.measured:
            text += " (measured)"
        return f"{self.name}: {text}"


@record
class Estimate:
    """A peak in bytes, as a range."""

    low: int  # resident for certain
    expected: int
    high: int | None  # None while there is a gap
    phase: str
    terms: tuple[Term, ...]  # of the phase with the largest expected size
    gaps: tuple[Gap, ...] = ()  # what the job describes and could not be sized
    uncounted: tuple[str, ...] = ()  # what the job does not describe: `the dataset`
    allocated: int | None = None  # GPU only: predicts torch.cuda.max_memory_allocated()
    reserved: int | None = None  # GPU only: predicts torch.cuda.max_memory_reserved()
    pageable: int = 0  # GPU only: the part of `expected` that the driver moves to RAM when the GPU is full
    parameters: int | None = None  # GPU only: of the base model
    vllm_weights: int | None = None  # GPU only: the copy that a colocated vLLM must hold within its share
    fits_up_to: Mapping[str, int] | None = None  # GPU only: the largest batch and length at which `high` fits
    is_guess: bool = False  # the model's size is one, so the need may as well be smaller
    widest_unknown: Gap | None = None  # what would narrow a wide range the most

    @property
    def sized_high(self) -> int:
        """The upper bound of all that could be sized: `high`, gaps aside."""
        if self.high is None:
            return sum(term.high for term in self.terms)
        return self.high

    @property
    def need_text(self) -> str:
        """The need in words, to follow `needs`. Only `low` is ever called a least."""
        if not self.expected and self.high:
            return f"at most {size_text(self.high)}"
        if self.is_guess:
            return f"about {size_text(self.expected)}"
        if self.gaps and self.low and 2 * self.low >= self.expected:  # a far lower bound would mislead
            return f"at least {size_text(self.low)}"
        if self.gaps:
            return f"perhaps {size_text(self.expected)} or more" if self.expected else "an unknown amount"
        return size_text(self.expected)

    @classmethod
    def peak(
        cls, phases: Mapping[str, Iterable[Term]], gaps: Iterable[Gap] = (), uncounted: Iterable[str] = ()
    ) -> Estimate:
        """Return the peak over phases that never overlap. Each bound is that of its own largest phase."""
        held = {phase: [term for term in terms if term.high] for phase, terms in phases.items()}
        totals = {phase: total_size(terms) for phase, terms in held.items()}
        phase = max(totals, key=lambda name: totals[name].expected)
        highest = max(totals, key=lambda name: totals[name].high)
        peak, gaps = Range.largest(totals.values()), tuple(gaps)
        return cls(
            low=round(peak.low),
            expected=round(peak.expected),
            high=None if gaps else round(peak.high),
            phase=phase,
            terms=tuple(held[phase]),
            gaps=gaps,
            uncounted=tuple(uncounted),
            widest_unknown=_widest_unknown(held[highest], peak.expected),
        )


def total_size(terms: Iterable[Term]) -> Range:
    """Add up the bounds of these terms."""
    low = expected = high = 0
    for term in terms:
        low, expected, high = low + term.low, expected + term.expected, high + term.high
    return Range(low, expected, high)


def _widest_unknown(terms: list[Term], expected: float) -> Gap | None:
    widths: dict[Gap, int] = {}
    for term in terms:
        if term.unknown:
            widths[term.unknown] = widths.get(term.unknown, 0) + term.high - term.low
    wide = [unknown for unknown, width in widths.items() if width > WIDE * expected]
    return max(wide, key=widths.__getitem__, default=None)


class Estimates(NamedTuple):
    """None is an estimate that cannot be made."""

    host: Estimate | None = None  # per node
    shm: Estimate | None = None  # per node
    gpu: Estimate | None = None  # per GPU
    checkpoint: Estimate | None = None  # one saved checkpoint on disk, optimizer state included
