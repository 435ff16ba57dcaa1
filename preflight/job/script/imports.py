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
    always: bool


def imports_of(tree: ast.Module, path: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The top-level packages that are always imported, and those that may be."""
    modules = _LocalModules(path)
    packages: dict[str, bool] = {}
    waiting = deque([(path, list(_imports(tree.body, always=True, is_main=True)))])
    while waiting:
        importer, imports = waiting.popleft()
        for found in sorted(imports, key=lambda found: not found.always):
            files = modules.files_of(found, importer)
            if not files and not found.level and found.parts[0] not in sys.stdlib_module_names:
                packages[found.parts[0]] = packages.get(found.parts[0], False) or found.always
            waiting += [(file, modules.imports_in(file, found.always)) for file in files]
    return tuple(name for name in packages if packages[name]), tuple(name for name in packages if not packages[name])


class _LocalModules:
    def __init__(self, script: str) -> None:
        root = os.path.dirname(script)
        while root and os.path.isfile(os.path.join(root, "__init__.py")) and root != os.path.dirname(root):
            root = os.path.dirname(root)
        self._roots = list(dict.fromkeys([os.path.dirname(script), root]))
        self._listings: dict[str, frozenset[str]] = {}
        self._read = {(script, True), (script, False)}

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

    def imports_in(self, file: str, always: bool) -> list[_Import]:
        if (file, always) in self._read or (file, True) in self._read or len(self._read) > MAX_MODULES:
            return []
        self._read.add((file, always))
        try:
            header = re.split(
                r"^(?:def |class |async def |@)", read_start(file, HEADER_BYTES)[0], maxsplit=1, flags=re.M
            )
            return list(_imports(parse(header[0]).body, always, is_main=False))
        except (OSError, SyntaxError, ValueError):
            return []


def _imports(body: list[ast.stmt], always: bool, is_main: bool) -> Iterator[_Import]:
    waiting = [(node, always) for node in reversed(body)]  # a stack, as a long `elif` chain nests deeply
    while waiting:
        node, always = waiting.pop()
        inner: list[tuple[ast.stmt, bool]] = []
        match node:
            case ast.Import(names):
                yield from (_Import(tuple(alias.name.split(".")), 0, always) for alias in names)
            case ast.ImportFrom(module, names, level):
                parents = module.split(".") if module else []
                yield from (_Import((*parents, alias.name), level, always) for alias in names)
            case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING"), _, otherwise):
                inner = [(child, always) for child in otherwise]
            case ast.If(test, guarded, _) if is_main_guard(test):
                inner = [(child, always) for child in guarded if is_main]
            case _:
                inner = [(child, always and isinstance(node, ast.ClassDef)) for child in _statements_in(node)]
        waiting += reversed(inner)


def _statements_in(node: ast.AST) -> Iterator[ast.stmt]:
    for field in ("body", "orelse", "handlers", "finalbody", "cases"):
        for child in getattr(node, field, ()):
            yield from [child] if isinstance(child, ast.stmt) else child.body
