"""The files that a config inherits from, as in OpenMMLab and Detectron2."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from preflight.inputs.deadline import Stalled, within
from preflight.inputs.files import READ_SECONDS
from preflight.job.dialects.toolkit import references
from preflight.job.dialects.toolkit.tree import Entry, Tree, laid_over
from preflight.records.errors import InputError
from preflight.records.settings import Note

MAX_DEFAULT_FILES = 4  # that are tried as the unnamed base of a config

_BASE_KEYS = ("_base_", "base", "base_config", "inherit", "inherit_from", "extends", "include", "includes")
_YACS_FILES = ("config.py", "config/default.py", "config/defaults.py", "lib/config/default.py")
_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py")


def with_bases(tree: Tree, notes: list[Note]) -> dict[str, Entry]:
    """Return the tree's entries over those of the files that it names as its bases. A missing one is a note."""
    return _with_bases(tree, notes, {os.path.realpath(tree.file)}, references.IncludeBudget(tree.file))


def _with_bases(tree: Tree, notes: list[Note], above: set[str], budget: references.IncludeBudget) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name, path in _named_bases(tree):
        budget.spend(files=1)
        scope = references.within(tree.scope, references.folder_of(tree.file), *tree.scope.folders[:1])
        if not scope.find(path):
            text = f"{tree.source(name)}: {path}: no such file"
            notes.append(Note(text, "check the base config's path", is_undecided=True))
            continue
        place, text = scope.read(path)
        if os.path.realpath(place) in above:
            raise InputError(f"{tree.source(name)}: {path} inherits from itself; remove the cycle")
        budget.spend(length=len(text))
        base = references.tree_of(text, place, tree.scope)
        entries = laid_over(entries, _with_bases(base, notes, above | {os.path.realpath(place)}, budget))
    return laid_over(entries, tree.entries)


def _named_bases(tree: Tree) -> Iterator[tuple[str, str]]:
    for name in _BASE_KEYS:
        written = tree.get(name) if tree.has(name) else None
        for path in written if isinstance(written, list) else [written]:
            if isinstance(path, str) and path.lower().endswith(_SUFFIXES):
                yield name, path


def project_defaults(tree: Tree) -> dict[str, Entry]:
    """Return the keys of a file of defaults that the script probably lays this config over.

    It has every key of the config. It has `default` in its name and lies beside the config or one folder up, or it is
    where projects keep yacs' defaults.
    """
    written = {name for name, entry in tree.entries.items() if entry.form == "file"}
    if not written or tree.has(*_BASE_KEYS):
        return {}
    project = references.within(tree.scope, *tree.scope.folders[:1])
    for path in (*_default_files(tree.file)[:MAX_DEFAULT_FILES], *filter(None, map(project.find, _YACS_FILES))):
        with suppress(InputError):
            entries = references.open_tree(path, references.within(tree.scope, "")).entries
            if written < entries.keys():
                return dict(entries)
    return {}


def _default_files(config: str) -> list[str]:
    folder, suffix = references.folder_of(config), os.path.splitext(config)[1]
    paths = []
    for place in (folder, os.path.join(folder, "..")):
        with suppress(OSError, ValueError, Stalled):
            names = within(READ_SECONDS, partial(os.listdir, place))
            paths += [
                os.path.join(place, name) for name in sorted(names) if "default" in name and name.endswith(suffix)
            ]
    return paths
