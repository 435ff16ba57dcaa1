"""Wording that several checks share."""

from collections.abc import Iterable


def listed(words: Iterable[str], most: int = 3) -> str:
    """Join the first few words, and count the rest."""
    words = list(dict.fromkeys(words))
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
