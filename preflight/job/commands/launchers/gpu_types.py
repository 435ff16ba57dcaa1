"""The card that a scheduler is asked for, among features and labels that may mean anything."""

import re
from collections.abc import Iterable

_CARD = r"(?<![a-z0-9])(?:[abhklptv]\d{2,4}[a-z]?|[alt][24]|g[bh]\d00|mi\d{2,3}[ax]?|(?:[rg]tx|titan)\w*)(?![a-z0-9])"
_MEMORY = r"(?:(?:gpu|vram|hbm)_?)?(\d{2,3})g(?:b|ib)?"


def card_among(features: Iterable[str]) -> str | None:
    """Return the one feature that names a card, with the one that gives its memory: `a100_80gb`."""
    features = [feature.lower() for feature in features]
    cards = [feature for feature in features if re.search(_CARD, feature)]
    if not cards:
        return None
    sizes = [found[1] for feature in features if (found := re.fullmatch(_MEMORY, feature))]
    card = max(cards, key=len)  # `a100` in --gres, and `a100_80gb` as a constraint
    return f"{card}_{sizes[0]}gb" if len(sizes) == 1 and sizes[0] not in card else card
