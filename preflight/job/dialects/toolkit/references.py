"""Finding and opening the files that a config names."""

import os
from collections.abc import Callable

from preflight.inputs.documents import parse_document
from preflight.inputs.files import MAX_TEXT_BYTES, candidates, look_up, read_text
from preflight.job.dialects.toolkit.tree import Tree, entries_of
from preflight.records.errors import InputError
from preflight.records.units import size_text

MAX_FILES = 200  # that one config may pull in
MAX_PARENTS = 6  # folders above a config in which its project's root is looked for


def folders_above(file: str) -> list[str]:
    """The file's folder, then its parents: recipes name their files from the root of their repository."""
    folders = [os.path.dirname(file) or "."]
    while len(folders) <= MAX_PARENTS:
        folders.append(os.path.normpath(os.path.join(folders[-1], "..")))
    return folders


def first_that(test: Callable[[str], bool], paths: list[str]) -> str | None:
    return look_up(lambda _: next(filter(test, paths), None), paths[0]) if paths else None


def find(path: str, beside: str, test: Callable[[str], bool] = os.path.isfile) -> str | None:
    """A path that the file `beside` names: from the working directory, then from that file's folder upwards."""
    return first_that(test, candidates(path, folders_above(beside)))


class Budget:
    """What is left of the files and the text that one config may pull in."""

    def __init__(self, config: str) -> None:
        self._config, self._files, self._length = config, MAX_FILES, MAX_TEXT_BYTES

    def spend(self, files: int = 0, length: int = 0) -> None:
        self._files -= files
        self._length -= length
        if min(self._files, self._length) < 0:
            most = f"{MAX_FILES} files or {size_text(MAX_TEXT_BYTES)}"
            raise InputError(f"{self._config}: it pulls in more than {most}; look for a runaway include")


def tree_of(text: str, path: str) -> Tree:
    document = parse_document(text, path)
    if not isinstance(document.data, dict | None):
        raise InputError(f"{path}: holds no keys")
    return Tree(entries_of(document.data or {}, path), path, document.format, is_referenced=True)


def open_tree(path: str, beside: str) -> Tree:
    if not (found := find(path, beside)):
        raise InputError(f"{path}: no such file")
    return tree_of(read_text(found), found)
