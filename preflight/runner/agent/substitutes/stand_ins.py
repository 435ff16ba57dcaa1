"""Tells the report what was stood in for."""

from __future__ import annotations

import os

from ...events import StoodIn
from ..channel import FOLDER, send

noted: list[str] = []


def note(what: str) -> None:
    """Name something that the job would fetch or compile, and this run does without."""
    if what not in noted:
        noted.append(what)
        if FOLDER in os.environ:
            send(StoodIn(what))
