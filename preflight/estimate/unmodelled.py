"""Widening the terms that an unmodelled part of the job can move."""

from preflight.records.estimate import Gap, Range, Term
from preflight.records.job import Job
from preflight.records.settings import Unmodelled

UNBOUNDED_FACTOR = 2.0  # in RAM and on disk, a part without a bound is at most one more model


def widened(terms: list[Term], job: Job, is_loading: bool = False) -> list[Term]:
    """Scale the bounds of each term by the unmodelled parts that name its kind.

    While the model `is_loading`, doubt about how it will train lowers nothing: a frozen weight is loaded too.
    """
    for part in job.unmodelled:
        if is_loading and not part.is_of_loading:
            part = part._replace(low_factor=1.0)
        terms = [_widened(term, part) if term.kind in part.kinds else term for term in terms]
    return terms


def unbounded_parts(job: Job) -> list[Gap]:
    """Return the unmodelled parts that leave GPU memory without an upper bound."""
    return [Gap(part.what) for part in job.unmodelled if part.high_factor is None]


def _widened(term: Term, part: Unmodelled) -> Term:
    factors = Range(min(part.low_factor, 1), 1, max(part.high_factor or UNBOUNDED_FACTOR, 1))
    if factors.low == factors.high:
        return term
    return term.resized(term.size * factors)._replace(unknown=Gap(part.what))
