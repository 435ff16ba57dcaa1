"""Tells a checkpoint's weights from data, by the names under which a file holds them."""

from __future__ import annotations

import re
from collections.abc import Collection

_OPTIMIZER_STATE = re.compile(r"exp_avg(_sq)?|momentum_buffer")


def weights_among(names: Collection[str]) -> set[str]:
    """Return the names of weights and optimizer state. Only a module's path, which has dots, names a weight."""
    has_modules = any(name.endswith(".weight") for name in names)
    return {name for name in names if (has_modules and "." in name) or _OPTIMIZER_STATE.fullmatch(name)}
