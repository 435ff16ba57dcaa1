"""Guessing what a misspelt name was meant to be."""

from collections.abc import Iterable


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known word that is spelt most like this one, if any is near enough."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(word[:200], list(known), n=1, cutoff=cutoff)), None)


def normalized(distribution: str) -> str:
    """Return a distribution's name as pip compares it: `Flash_Attn` gives `flash-attn`."""
    return distribution.lower().replace("_", "-").replace(".", "-")
