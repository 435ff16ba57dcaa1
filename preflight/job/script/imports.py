"""The packages that a script imports, itself and through the modules of its project."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from preflight.job.script.source import is_main_guard, parse, read_start
from preflight.needs import NOT_IN_EVERY_PYTHON, PROJECT_FOLDERS
from preflight.records.script import POSIX_ONLY, Import
from preflight.records.units import KiB

MAX_MODULES = 64
MAX_MODULE_BYTES = 128 * KiB
MAX_HEADER_CHARACTERS = 16 * KiB

# Code after which a name may import although the environment lacks it. Omniverse's launchers add their own packages.
_CHANGES_IMPORTS = re.compile(
    r"sys\.(?:path\b|meta_path|path_hooks|modules(?:\[[^\n]*\] *=[^=]|\.(?:update|setdefault)))|from sys import"
    r"|addsitedir|rootutils|autoroot|PYTHONPATH|os\.exec|pip3?['\", ]+install|AppLauncher\(|SimulationApp\("
    r"|(?m:^(?:os\.system|subprocess\.\w+|shutil\.\w+)\()"
)
_ALWAYS_THERE = {*sys.stdlib_module_names, "__main__", "__mp_main__"} - {*POSIX_ONLY, *NOT_IN_EVERY_PYTHON}
_FIRST_DEFINITION = re.compile(r"^(?:def |class |async def |@)", re.MULTILINE)


class _Statement(NamedTuple):
    parts: tuple[str, ...]  # `a.b`, or `a.b.c` for `from a.b import c`
    level: int  # the dots of a relative import
    line: int


def read_imports(tree: ast.Module, text: str, path: str, unseen_line: int | None) -> tuple[Import, ...]:
    """List the top-level packages that are always imported: not under a condition, in a `try` or in a function.

    From `unseen_line` on, the script has run code that may have made a module.
    """
    walk = _ImportWalk(path)
    walk.follow(path, text, _statements(tree.body, is_main=True), unseen_line)
    walk.follow_project()
    return tuple(walk.packages.values())


class _ImportWalk:
    """Follows imports in the order that Python runs them, as one may change the path for those after it."""

    def __init__(self, script: str) -> None:
        self.packages: dict[str, Import] = {}
        self._folder = os.path.dirname(script)
        self._roots = list(dict.fromkeys([self._folder, _package_root(self._folder)]))
        self._listings: dict[str, frozenset[str]] = {}
        self._read = {script}
        self._path_is_known = True
        self._not_beside: list[_Statement] = []

    def follow(self, file: str, text: str, statements: Iterator[_Statement], unseen_line: int | None = None) -> None:
        change = min(filter(None, (_line_of_first_change(text), unseen_line)), default=None)
        for statement in statements:
            if change and change <= statement.line:
                self._path_is_known = False
            name = statement.parts[0]
            if statement.parts[:3] == (
                "torch",
                "utils",
                "tensorboard",
            ):  # it imports a package that torch does not bring
                name = "tensorboard"
            if not statement.level and name in _ALWAYS_THERE:
                continue
            modules = self._files_of(statement, file)
            if not modules and not statement.level:
                self._not_beside.append(statement)
                if name not in self.packages:
                    self.packages[name] = Import(name, f"{self._shown(file)}:{statement.line}", self._path_is_known)
            for module in modules:
                self._enter(module)
        if change:
            self._path_is_known = False

    def follow_project(self) -> None:
        """Follow the packages that the project holds elsewhere. Python may find another copy, so this is never sure."""
        self._path_is_known = False
        self._roots += PROJECT_FOLDERS
        for statement in list(self._not_beside):
            for module in self._files_of(statement, ""):
                self._enter(module)

    def _shown(self, file: str) -> str:
        """Name a file from the script's folder, unless it lies outside that."""
        inside = os.path.relpath(file, self._folder or ".")
        return file if inside.startswith(os.pardir) else inside

    def _enter(self, file: str) -> None:
        """Of a local module, only the imports above the first function or class are parsed, which is far quicker."""
        if file in self._read:
            return
        self._read.add(file)
        if len(self._read) > MAX_MODULES:
            self._path_is_known = False
            return
        try:
            text, _ = read_start(file, MAX_MODULE_BYTES)
        except OSError:
            self._path_is_known = False
            return
        try:
            body = parse(_FIRST_DEFINITION.split(text[:MAX_HEADER_CHARACTERS], maxsplit=1)[0]).body
        except (SyntaxError, ValueError):
            body = []
        self.follow(file, text, _statements(body, is_main=False))

    def _files_of(self, statement: _Statement, importer: str) -> list[str]:
        """List the local files that an import runs."""
        roots = self._roots
        if statement.level:
            roots = [os.path.normpath(os.path.join(os.path.dirname(importer), *[".."] * (statement.level - 1)))]
        for root in roots:
            if files := self._files_under(root, statement.parts):
                return [os.path.normpath(file) for file in files]
        return []

    def _files_under(self, folder: str, parts: tuple[str, ...]) -> list[str]:
        files = []
        for part in parts:
            inner = os.path.join(folder, part)
            if self._holds(folder, part) and self._holds(inner, "__init__.py"):
                files.append(os.path.join(inner, "__init__.py"))
            elif self._holds(folder, f"{part}.py"):
                return [*files, f"{inner}.py"]
            elif not self._holds(folder, part):
                break
            folder = inner
        return files

    def _holds(self, folder: str, name: str) -> bool:
        """One listing answers for all the names that are tried in a folder."""
        if folder not in self._listings:
            try:
                self._listings[folder] = frozenset(os.listdir(folder or "."))
            except OSError:
                self._listings[folder] = frozenset()
        return name in self._listings[folder]


def _package_root(folder: str) -> str:
    """Return the folder above the outermost package that holds this one."""
    while folder and os.path.isfile(os.path.join(folder, "__init__.py")) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return folder


def _line_of_first_change(text: str) -> int | None:
    for match in _CHANGES_IMPORTS.finditer(text):
        line_start = text.rfind("\n", 0, match.start()) + 1
        if not text[line_start : match.start()].lstrip().startswith("#"):
            return text.count("\n", 0, match.start()) + 1
    return None


def _statements(body: list[ast.stmt], is_main: bool) -> Iterator[_Statement]:
    waiting = body[::-1]  # a stack, as a long `elif` chain nests deeply
    while waiting:
        match node := waiting.pop():
            case ast.Import(names):
                yield from (_Statement(tuple(alias.name.split(".")), 0, node.lineno) for alias in names)
            case ast.ImportFrom(module, names, level):
                parents = module.split(".") if module else []
                yield from (_Statement((*parents, alias.name), level, node.lineno) for alias in names)
            case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(_, "TYPE_CHECKING"), _, otherwise):
                waiting += reversed(otherwise)
            case ast.If(test, guarded, _) if is_main and is_main_guard(test):
                waiting += reversed(guarded)
            case ast.ClassDef(body=inside):
                waiting += reversed(inside)
