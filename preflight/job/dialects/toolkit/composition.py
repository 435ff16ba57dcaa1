"""Hydra's defaults lists, composed without Hydra: importing it costs more than a whole check, and it loads plugins."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from preflight.inputs import scalars
from preflight.job.dialects.toolkit import references
from preflight.job.dialects.toolkit.tree import Entry, Tree, laid_over, normal
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.settings import Note

ROOT_LEVELS = 3  # how far above a group's file the root of its tree is looked for

_PRIMARY_NAMES = ("train", "config", "main", "default")


class Composed(NamedTuple):
    """The keys of a whole tree, and a note for each file that was missing."""

    entries: dict[str, Entry]
    notes: list[Note]


class _Config(NamedTuple):
    tree: Tree
    header: str | None  # its `# @package` line
    length: int


class _Default(NamedTuple):
    """One item of a defaults list."""

    group: str  # as written; for a bare config, its folder
    option: Any
    package: str | None = None
    keywords: tuple[str, ...] = ()  # `optional`, `override`; `bare` for a config that is named without a group


def compose(tree: Tree) -> Composed:
    """Compose the file that the user named, which has the command's overrides laid over it."""
    command = {name: entry for name, entry in tree.entries.items() if entry.is_from_command}
    scope = references.within(tree.scope, "")
    text = scope.read(tree.file)[1] if scope.find(tree.file) else ""  # a pipe is spent
    top = _Config(tree, _header(text), len(text))
    roots = references.within(scope).beside(tree.file).folders[: ROOT_LEVELS + 1]
    choices: dict[str, Any] = {}
    if top.header == "_global_" and (
        primary := _primary_above(roots, scope)
    ):  # an experiment: it only changes a primary
        roots, top = (references.folder_of(primary),), _load(primary, scope)
        group, option = posixpath.split(os.path.relpath(tree.file, roots[0]).replace(os.sep, "/"))
        choices[group] = option
    for name, entry in list(command.items()):
        group = ".".join(entry.parts)
        if entry.form == "word" and references.within(scope, roots[0]).find_folder(group.partition("@")[0]):
            choices[group] = command.pop(name).value
    composer = _Composer(references.within(scope, *roots), top)
    entries = composer.entries(choices, [])
    if unused := [key for key in composer.choices if key not in composer.used]:  # as in `+experiment=fast`
        entries = composer.entries(choices, [_parse({key: composer.choices[key]}) for key in unused])
    return Composed(laid_over(entries, command), list(dict.fromkeys(composer.notes)))


def _header(text: str) -> str | None:
    for line in text.split("\n"):
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if found := re.fullmatch(r"#\s*@package\s+(\S+)", line.strip()):
            return found[1]
    return None


def _load(path: str, scope: Scope) -> _Config:
    text = references.within(scope, "").read(path)[1]
    return _Config(references.tree_of(text, path, scope), _header(text), len(text))


def _primary_above(folders: tuple[str, ...], scope: Scope) -> str | None:
    for folder in folders[1:]:
        for name in _PRIMARY_NAMES:
            if path := references.within(scope, folder).find(f"{name}.yaml"):
                with suppress(InputError):
                    if isinstance(_load(path, scope).tree.get("defaults"), list):
                        return os.path.normpath(path)
    return None


def _parse(item: Any) -> _Default:
    if isinstance(item, dict) and item:
        key, option = next(iter(item.items()))
        *keywords, name = key.split() or [""]
        group, at, package = name.partition("@")
        return _Default(group, option, package if at else None, tuple(keywords))
    path, at, package = str(item).partition("@")
    return _Default(*posixpath.split(path), package if at else None, ("bare",))


def _package(written: str, parent: str, group: str) -> str:
    """`written` is relative to `parent`, unless it starts at `_global_`."""
    parts = [*parent.split("."), *written.replace("_group_", group.replace("/", ".")).split(".")]
    while "_global_" in parts:
        parts = parts[parts.index("_global_") + 1 :]
    return ".".join(part for part in parts if part not in ("", "_here_"))


class _Composer:
    def __init__(self, roots: Scope, top: _Config) -> None:
        self._roots, self._top = roots, top
        self._loaded: dict[str, _Config] = {}
        self._budget = references.IncludeBudget(top.tree.file)
        self.choices: dict[str, Any] = {}  # by `_key`
        self.used: set[str] = set()
        self.notes: list[Note] = []

    def entries(self, choices: dict[str, Any], appended: list[_Default]) -> dict[str, Entry]:
        self.choices, self._budget, self.notes = dict(choices), references.IncludeBudget(self._top.tree.file), []
        merged: dict[str, Entry] = {}
        for package, tree in reversed(list(self._backwards(self._top, "", "", (), appended))):
            parts = tuple(filter(None, package.split(".")))
            placed = [
                entry._replace(parts=(*parts, *entry.parts))
                for name, entry in tree.entries.items()
                if name.partition(".")[0] != "defaults" and not entry.is_from_command
            ]
            named = {normal(".".join(entry.parts)): entry for entry in placed}
            merged = laid_over(merged, {n: e for n, e in named.items() if e.value != "???" or n not in merged})
        return merged

    def _backwards(
        self, config: _Config, folder: str, package: str, above: tuple[str, ...], appended: list[_Default]
    ) -> Iterator[tuple[str, Tree]]:
        """Last file first, as Hydra walks them, so that an override is known before the choice that it replaces."""
        path = config.tree.file
        if os.path.realpath(path) in above:
            raise InputError(f"{path}: its defaults list includes itself; remove the cycle")
        self._budget.spend(length=config.length)
        written = config.tree.get("defaults")
        items = list(map(_parse, written[: references.MAX_FILES])) if isinstance(written, list) else []
        myself = _parse("_self_")
        items += ([] if myself in items else [myself]) + appended
        for item in reversed(items):
            if "override" in item.keywords:
                self.choices.setdefault(_key(item, folder, package), item.option)
        for item in reversed(items):
            if item == myself:
                yield package, config.tree
            elif "override" not in item.keywords:
                group = _group(item, folder)
                for option, child in self._selected(item, folder, package, path):
                    header = item.package is None and child.header
                    inner = _package(header, "", group) if header else _listed_package(item, folder, package)
                    inner_folder = posixpath.dirname(posixpath.join(group, option))
                    yield from self._backwards(child, inner_folder, inner, (*above, os.path.realpath(path)), [])

    def _selected(self, item: _Default, folder: str, package: str, beside: str) -> Iterator[tuple[str, _Config]]:
        group, options = _group(item, folder), item.option
        if "bare" not in item.keywords:
            self.used.add(key := _key(item, folder, package))
            options = self.choices.get(key, options)
        if group.partition("/")[0] == "hydra":  # its own settings, most of them built in
            return
        for option in reversed(options[: references.MAX_FILES] if isinstance(options, list) else [options]):
            if option is None or isinstance(option, dict | list):
                continue
            self._budget.spend(files=1)
            name = posixpath.join(group, re.sub(r"\.ya?ml$", "", scalars.text(option)))
            if found := self._roots.find(f"{name}.yaml") or self._roots.find(f"{name}.yml"):
                if found not in self._loaded:
                    self._loaded[found] = _load(found, self._roots)
                yield scalars.text(option), self._loaded[found]
            elif "optional" not in item.keywords:
                self.notes.append(self._missing(group, scalars.text(option), beside))

    def _missing(self, group: str, option: str, beside: str) -> Note:
        if option == "???":
            fix = f"give your command after --, with its {group}=NAME"
            return Note(f"{beside}: {group} must be chosen", fix, is_undecided=True)
        text = f"{beside}: the default {scalars.shown(posixpath.join(group, option))} is no file, so it was not read"
        # Without such a folder it is probably a schema that the script registers, or in an installed package.
        root = references.within(self._roots, self._roots.folders[0])
        is_typo = group and "$" not in option and root.find_folder(group)
        return Note(text, "check its name" if is_typo else "")


def _group(item: _Default, folder: str) -> str:
    return posixpath.normpath(posixpath.join("/", folder, item.group)).lstrip("/")


def _listed_package(item: _Default, folder: str, parent: str) -> str:
    return _package(item.package or item.group.replace("/", "."), parent, _group(item, folder))


def _key(item: _Default, folder: str, parent: str) -> str:
    """How an override names this choice."""
    group, package = _group(item, folder), _listed_package(item, folder, parent)
    return group if package == group.replace("/", ".") else f"{group}@{package or '_global_'}"
