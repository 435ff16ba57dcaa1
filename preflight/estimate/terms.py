"""Making one term from another."""

from preflight.records.estimate import Term
from preflight.records.units import plural, size_text


def times(term: Term, count: int, noun: str, name: str | None = None, nouns: str = "") -> Term:
    """Return `count` of them: `6 ranks × 86.7 GiB`. A single one keeps its own arithmetic."""
    formula = f"{plural(count, noun, nouns)} × {size_text(term.expected)}"
    if count == 1 and term.formula:
        formula = term.formula
    return term.resized(term.size * count)._replace(name=name or term.name, formula=formula)


def uncertain(term: Term) -> Term:
    """Return it as something that is likely to be held, but that `low` does not count."""
    return term._replace(low=0)


def possible(term: Term) -> Term:
    """Return it as something that a script may or may not hold at this point, so that only `high` counts it."""
    return term._replace(low=0, expected=0, formula="")
