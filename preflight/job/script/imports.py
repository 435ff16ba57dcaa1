"""The packages that a script imports, itself and through the modules beside it."""

import ast
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from preflight.job.script.source import is_main_guard, parse, read_start
from preflight.records.units import KiB

MAX_MODULES = 48
HEADER_BYTES = 16 * KiB  # of a local module, only the imports above its first function or class are read


class _Import(NamedTuple):
    parts: tuple[str, ...]  # `a.b`, or `a.b.c` for `from a.b import c`
    level: int  # the dots of a relative import


def imports_of(tree: ast.Module, path: str) -> tuple[str, ...]:
    """The top-level packages that are always imported: not under a condition, in a `try` or in a function."""
    modules = _LocalModules(path)
    packages = []
    waiting = deque([(path, list(_imports(tree.body, is_main=True)))])
    while waiting:
        importer, imports = waiting.popleft()
        for found in imports:
            files = modules.files_of(found, importer)
            if not files and not found.level and found.parts[0] not in sys.stdlib_module_names:
                packages.append(found.parts[0])
            waiting += [(file, modules.imports_in(file)) for file in files]
    return tuple(dict.fromkeys(packages))


class _LocalModules:
    def __init__(self, script: str) -> None:
        root = os.path.dirname(script)
        while root and os.path.isfile(os.path.join(root, "__init__.py")) and root != os.path.dirname(root):
            root = os.path.dirname(root)
        self._roots = list(dict.fromkeys([os.path.dirname(script), root]))
        self._listings: dict[str, frozenset[str]] = {}
        self._read = {script}

    def _holds(self, folder: str, name: str) -> bool:
        """One listing answers for all the names that are tried in a folder."""
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset(os.listdir(folder or "."))
            except OSError:
                self._listings[folder] = frozenset()
        return name in self._listings[folder]

    def files_of(self, found: _Import, importer: str) -> list[str]:
        """The local files that an import runs."""
        if found.parts[0] in sys.stdlib_module_names and not found.level:
            return []
        package = os.path.normpath(os.path.join(os.path.dirname(importer), *[".."] * (found.level - 1)))
        for folder in [package] if found.level else self._roots:
            files = []
            for part in found.parts:
                if self._holds(folder, f"{part}.py"):
                    files.append(os.path.join(folder, f"{part}.py"))
                    break
                if not self._holds(folder, part):
                    break
                folder = os.path.join(folder, part)
                files += [os.path.join(folder, "__init__.py")] if self._holds(folder, "__init__.py") else []
            if files:
                return [os.path.normpath(file) for file in files]
        return []

    def imports_in(self, file: str) -> list[_Import]:
        if file in self._read or len(self._read) > MAX_MODULES:
            return []
        self._read.add(file)
        try:
            header = re.split(
                r"^(?:def |class |async def |@)", read_start(file, HEADER_BYTES)[0], maxsplit=1, flags=re.M
            )
            return list(_imports(parse(header[0]).body, is_main=False))
        except (OSError, SyntaxError, ValueError):
            return []


def _imports(body: list[ast.stmt], is_main: bool) -> Iterator[_Import]:
    waiting = body[::-1]  # a stack, as a long `elif` chain nests deeply
    while waiting:
        match waiting.pop():
            case ast.Import(names):
                yield from (_Import(tuple(alias.name.split(".")), 0) for alias in names)
            case ast.ImportFrom(module, names, level):
                parents = module.split(".") if module else []
                yield from (_Import((*parents, alias.name), level) for alias in names)
            case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING"), _, otherwise):
                waiting += reversed(otherwise)
            case ast.If(test, guarded, _) if is_main and is_main_guard(test):
                waiting += reversed(guarded)
            case ast.ClassDef(body=inside):
                waiting += reversed(inside)
