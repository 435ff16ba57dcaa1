"""Finding and opening the files that a config names."""

import os
from collections.abc import Callable

from preflight.inputs.deadline import Stalled, within
from preflight.inputs.documents import parse_document
from preflight.inputs.files import READ_SECONDS, candidates, read_text
from preflight.job.dialects.toolkit.tree import Tree, entries_of
from preflight.records.errors import InputError

MAX_FILES = 200  # that one config may pull in
MAX_MERGED_KEYS = 20_000  # in all of them
MAX_PARENTS = 6  # folders above a config in which its project's root is looked for


def folders_above(file: str) -> list[str]:
    """The file's folder, then its parents: recipes name their files from the root of their repository."""
    folders = [os.path.dirname(file) or "."]
    while len(folders) <= MAX_PARENTS:
        folders.append(os.path.normpath(os.path.join(folders[-1], "..")))
    return folders


def first_that(test: Callable[[str], bool], paths: list[str]) -> str | None:
    try:
        return within(READ_SECONDS, lambda: next(filter(test, paths), None))
    except Stalled as error:
        raise InputError(f"{paths[0]}: {error}; is it on a stalled mount?") from None


def find(path: str, beside: str, test: Callable[[str], bool] = os.path.isfile) -> str | None:
    """A path that the file `beside` names: from the working directory, then from that file's folder upwards."""
    return first_that(test, candidates(path, folders_above(beside)))


def tree_of(text: str, path: str) -> Tree:
    document = parse_document(text, path)
    if not isinstance(document.data, dict | None):
        raise InputError(f"{path}: holds no keys")
    return Tree(entries_of(document.data or {}, path), path, document.format, is_referenced=True)


def open_tree(path: str, beside: str) -> Tree:
    if not (found := find(path, beside)):
        raise InputError(f"{path}: no such file")
    return tree_of(read_text(found), found)
