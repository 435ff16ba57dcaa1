"""Opening the files that a config names."""

import os

from preflight.inputs.documents import parse_document
from preflight.inputs.files import MAX_TEXT_BYTES
from preflight.job.dialects.toolkit.tree import Tree, entries_of
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.units import size_text

MAX_FILES = 200  # that one config may pull in


class IncludeBudget:
    """What is left of the files and the text that one config may pull in."""

    def __init__(self, config: str) -> None:
        self._config, self._files, self._length = config, MAX_FILES, MAX_TEXT_BYTES

    def spend(self, files: int = 0, length: int = 0) -> None:
        """Count what was read. Raises InputError once it is too much."""
        self._files -= files
        self._length -= length
        if min(self._files, self._length) < 0:
            most = f"{MAX_FILES} files or {size_text(MAX_TEXT_BYTES)}"
            raise InputError(f"{self._config}: it pulls in more than {most}; look for a runaway include")


def within(scope: Scope, *folders: str) -> Scope:
    """Return the scope in which a relative path starts at one of these folders, which were found already."""
    return scope._replace(folders=folders)


def folder_of(file: str) -> str:
    """Return the folder that holds a file."""
    return os.path.dirname(file) or "."


def tree_of(text: str, path: str, scope: Scope) -> Tree:
    """Parse a file that another one names. Raises InputError."""
    document = parse_document(text, path)
    if not isinstance(document.data, dict | None):
        raise InputError(f"{path}: holds no keys")
    return Tree(entries_of(document.data or {}, path), path, document.format, scope, is_referenced=True)


def open_tree(path: str, scope: Scope) -> Tree:
    """Find and parse a file that a config names. Raises InputError."""
    place, text = scope.read(path)
    return tree_of(text, place, scope)
