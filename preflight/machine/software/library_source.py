"""The names and classes of an installed package, read from its source. Nothing is imported."""

import ast
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from preflight.machine.software.environment import Environment
from preflight.machine.software.files import entries, start_of
from preflight.records.arguments import ANY_OTHER, LIBRARIES
from preflight.records.units import MiB

MAX_SOURCE_BYTES = 2 * MiB
MAX_DEPTH = 12  # of imports and of bases

_PLAIN_DECORATORS = ("dataclass", "add_start_docstrings", "requires")  # they leave a class's arguments as they are
_TRL_LAUNCHERS = ("accelerate.commands.launch", "torch.distributed.run")  # get the flags that TRL does not know
_MADE_ON_DEMAND = r".*(Tokenizer|ImageProcessor|Fast).*"  # transformers finds stand-ins for such names

Fields = dict[str, str]  # each argument with its default


class _Module(NamedTuple):
    name: str
    is_package: bool
    text: str


class LibrarySource:
    """Answers questions about installed source. `files` are those that the answers depend on."""

    def __init__(self, environment: Environment) -> None:
        self.files: set[str] = set()
        self._environment = environment
        self._trees: dict[str, list[ast.stmt]] = {}

    def arguments(self, owner: str) -> str | None:
        """Return the arguments of a class, one of TRL's scripts or one of its commands, as `Imports.arguments` does."""
        if owner.startswith("trl "):
            fields = self._of_command(owner.removeprefix("trl "))
        elif re.fullmatch(r"trl\.scripts\.[a-z_]+", owner):
            fields = self._of_script(owner)
        else:
            module, _, name = owner.rpartition(".")
            fields = self._of_name(self._module(module), name, 0)
        if fields is None:
            return None
        return " ".join(f"{name}={default}" if default else name for name, default in fields.items())

    def lacks(self, full_name: str) -> bool:
        """Say whether `from package import name` surely fails. Any mention of the name counts as having it."""
        package, _, name = full_name.partition(".")
        module, folder = self._module(package), self._environment.package(package)
        if not module or not folder or not name.isidentifier() or name.startswith("_"):
            return False
        if re.search(rf"\b{name}\b", module.text) or entries(folder).keys() & {name, f"{name}.py"}:
            return False
        if re.search(r"(?m)^(def __getattr__|from \S+ import \*)", module.text):
            return False
        if "define_import_structure" not in module.text:
            return True
        return not re.fullmatch(_MADE_ON_DEMAND, name) and not _is_of_a_model(name, os.path.join(folder, "models"))

    # Modules

    def _module(self, name: str) -> _Module | None:
        package, *parts = name.split(".")
        folder = self._environment.package(package)
        if not folder:
            return None
        stem = os.path.join(folder, *parts)
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if text := start_of(path, MAX_SOURCE_BYTES):
                self.files.add(path)
                return _Module(name, path.endswith("__init__.py"), text)
        return None

    def _statements(self, module: _Module) -> list[ast.stmt]:
        if module.name not in self._trees:
            try:
                self._trees[module.name] = list(_at_top_level(ast.parse(module.text).body))
            except (SyntaxError, ValueError, RecursionError):  # it may be written for a newer Python than ours
                self._trees[module.name] = []
        return self._trees[module.name]

    def _imported_by(self, module: _Module, node: ast.ImportFrom) -> _Module | None:
        parents = module.name.split(".")
        base = parents[: len(parents) + module.is_package - node.level] if node.level else []
        name = ".".join(filter(None, [*base, node.module]))
        return self._module(name) if name.partition(".")[0] in LIBRARIES else None

    # Classes

    def _of_name(self, module: _Module | None, name: str, depth: int, only_fields: bool = False) -> Fields | None:
        """Follow a name through imports to its class."""
        if module is None or depth > MAX_DEPTH:
            return None
        for node in reversed(self._statements(module)):
            if isinstance(node, ast.ClassDef) and node.name == name:
                return self._of_class(module, node, depth, only_fields)
            if not isinstance(node, ast.ImportFrom):
                continue
            for alias in node.names:
                is_dummy = "dummy_" in (node.module or "")  # stands in for a class whose backend is missing
                if (alias.asname or alias.name) == name and not is_dummy:
                    return self._of_name(self._imported_by(module, node), alias.name, depth + 1, only_fields)
        return None

    def _of_class(self, module: _Module, node: ast.ClassDef, depth: int, only_fields: bool) -> Fields:
        """`only_fields` asks what a dataclass inherits from it, and not what calling it takes."""
        decorators = [_callee(one) for one in node.decorator_list]
        methods = {one.name: one for one in node.body if isinstance(one, ast.FunctionDef)}
        is_dataclass = "dataclass" in decorators
        fields: Fields = {}
        if node.keywords or "__new__" in methods or not set(decorators) <= set(_PLAIN_DECORATORS):
            fields[ANY_OTHER] = ""
        if "__init__" in methods and not only_fields:
            return fields | _parameters(methods["__init__"])
        for base in map(_callee, reversed(node.bases)):
            if base not in ("object", "ABC"):
                inherited = self._of_name(module, base, depth + 1, only_fields or is_dataclass)
                fields |= {ANY_OTHER: ""} if inherited is None else inherited
        for one in node.body if is_dataclass else ():
            if isinstance(one, ast.AnnAssign) and isinstance(one.target, ast.Name):
                fields[one.target.id] = _default(one.value)
                fields |= dict.fromkeys(_aliases(one.value), "")
        return fields

    # TRL's scripts

    def _of_script(self, name: str, is_launched: bool = False) -> Fields | None:
        """Some releases pass over an unknown flag, unless their command has given it to a launcher."""
        script = self._module(name)
        listed = re.search(r"dataclass_types = \(([\w, ]+)\)", script.text) if script else None
        if not script or not listed:
            return None
        fields = {"config": ""}
        for one in re.findall(r"\w+", listed[1]):
            found = self._of_name(script, one, 0) or self._of_name(self._module("trl"), one, 0)
            fields |= found or {ANY_OTHER: ""}
        if "return_remaining_strings=True" in script.text and not is_launched:
            fields[ANY_OTHER] = ""
        return fields

    def _of_command(self, name: str) -> Fields | None:
        fields = self._of_script(f"trl.scripts.{name}", is_launched=True)
        if fields is None:
            return None
        for launcher in map(self._module, _TRL_LAUNCHERS):
            flags = re.findall(r'"--([\w-]+)"', launcher.text) if launcher else [ANY_OTHER]
            fields = {flag.replace("-", "_"): "" for flag in flags} | fields
        return fields | {"accelerate_config": "", "env": ""}


def _at_top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Lazy packages import their names under `if TYPE_CHECKING` and in `try`."""
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _at_top_level([*node.body, *node.orelse])
        else:
            yield node


def _callee(node: ast.expr) -> str:
    """Return `dataclass` for `dataclasses.dataclass(...)`."""
    if isinstance(node, ast.Call):
        node = node.func
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))


def _parameters(initializer: ast.FunctionDef) -> Fields:
    signature = initializer.args
    fields = {one.arg: "" for one in (*signature.args[1:], *signature.kwonlyargs)}
    if signature.kwarg:
        fields[ANY_OTHER] = ""
    for decorator in initializer.decorator_list:
        match decorator:
            case ast.Call(ast.Name("deprecate_kwarg"), [ast.Constant(str(old)), *_]):
                fields[old] = ""
            case _:
                fields[ANY_OTHER] = ""
    return fields


def _default(value: ast.expr | None) -> str:
    """Return a default that is a number, a truth value, None or one word."""
    if isinstance(value, ast.Call):
        value = next((one.value for one in value.keywords if one.arg == "default"), None)
    if isinstance(value, ast.Constant) and re.fullmatch(r"[\w.+-]{1,40}", str(value.value)):
        return str(value.value)
    return ""


def _aliases(value: ast.expr | None) -> list[str]:
    """Return the further flags that a field's `metadata={"aliases": [...]}` gives it."""
    for node in ast.walk(value) if value else ():
        for key, listed in zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ():
            if isinstance(key, ast.Constant) and key.value == "aliases":
                return [name.replace("-", "_") for name in re.findall(r"--([\w-]+)", ast.unparse(listed))]
    return []


def _is_of_a_model(name: str, models: str) -> bool:
    """transformers also exports each `__all__` under `models/`. The likeliest folders are searched first."""
    folders = [folder for folder, is_folder in entries(models).items() if is_folder]
    folders.sort(key=lambda folder: (not name.lower().startswith(folder.replace("_", "")), folder != "auto"))
    folders += [os.path.join("deprecated", folder) for folder in entries(os.path.join(models, "deprecated"))]
    for folder in folders:
        for file in entries(os.path.join(models, folder)):
            if name in (folder, file.removesuffix(".py")):
                return True
            text = start_of(os.path.join(models, folder, file), MAX_SOURCE_BYTES) if file.endswith(".py") else ""
            if f'"{name}"' in text or f"class {name}(" in text:
                return True
    return not folders
