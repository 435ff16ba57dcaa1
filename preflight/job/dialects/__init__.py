"""Configs in other people's formats, recognised by content."""

from collections.abc import Sequence

from preflight.inputs.documents import Document
from preflight.records.reading import Reading


def read_foreign(document: Document, overrides: Sequence[str] = (), has_own_section: bool = False) -> Reading:
    raise NotImplementedError
