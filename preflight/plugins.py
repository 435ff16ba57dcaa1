"""Declaring checks, and finding them by entry point and in `--plugin` files."""

import atexit
import gc
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from types import ModuleType
from typing import NamedTuple, TypeVar

from preflight.inputs.entry_points import entry_points
from preflight.inputs.files import read_text
from preflight.records.context import Context
from preflight.records.errors import InputError
from preflight.records.result import Result

GROUP = "preflight.checks"

CheckFunction = Callable[[Context], Result | Iterable[Result]]
F = TypeVar("F", bound=CheckFunction)


class Check(NamedTuple):
    """A registered check."""

    id: str
    function: CheckFunction

    @property
    def question(self) -> str:
        """The first paragraph of its docstring."""
        return " ".join((self.function.__doc__ or "").strip().split("\n\n")[0].split())


def check(id: str) -> Callable[[F], F]:
    """Mark a function as the check with this id, such as `site.memory`."""
    if not isinstance(id, str) or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", id):
        raise ValueError('a check needs an id of dotted words, as in @check("site.memory")')

    def mark(function: F) -> F:
        function.__dict__["preflight_id"] = id
        return function

    return mark


def load_checks(files: Iterable[str] = ()) -> list[Check]:
    """Load the installed checks, and those in these plugin files."""
    found = [*_installed(), *(one for path in files for one in _from_file(path))]
    if not found:
        raise InputError("no checks are installed; reinstall with: pip install --force-reinstall train-preflight")
    checks: dict[str, Check] = {}
    for one in found:
        first = checks.setdefault(one.id, one)
        if first.function is not one.function:
            homes = f"{first.function.__module__} and {one.function.__module__}"
            raise InputError(f"{homes} both define the check {one.id}; rename one")
    return list(checks.values())


def _installed() -> Iterator[Check]:
    for name, module in sorted(entry_points(GROUP), key=lambda entry: (entry[0] != "builtin", entry)):
        if name != "builtin":
            _clean_up_at_exit()
        try:
            yield from _checks_in(import_module(module))
        except (Exception, SystemExit) as error:
            yield _broken(name, error)


def _clean_up_at_exit() -> None:
    """Have the command exit as any Python program does, so that a file that a plugin left open is written out."""
    atexit.unregister(gc.unfreeze)
    atexit.register(gc.unfreeze)


def _broken(name: str, error: BaseException) -> Check:
    """Someone else's broken package must not stop a job."""
    summary = f"its checks could not be loaded: {type(error).__name__}: {error}"

    def report(ctx: Context) -> Result:
        """This plugin could not be loaded."""
        return Result.warn(summary, fix=f"repair or uninstall the plugin, or pass --ignore plugin.{name}")

    return Check(f"plugin.{name}", report)


def _from_file(path: str) -> list[Check]:
    source = read_text(path)
    _clean_up_at_exit()
    module = ModuleType(f"preflight_plugin_{re.sub(r'[^A-Za-z0-9]', '_', path)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: the plugin could not be loaded: {type(error).__name__}: {error}") from None
    checks = list(_checks_in(module))
    if not checks:
        raise InputError(f'{path}: defines no check; mark a function with @check("site.name")')
    return checks


def _checks_in(module: ModuleType) -> Iterator[Check]:
    """Those of the module and of the submodules that it imports, in order."""
    for name, value in list(vars(module).items()):
        if isinstance(value, ModuleType):
            if value.__name__ == f"{module.__name__}.{name}":
                yield from _checks_in(value)
        elif callable(value) and "preflight_id" in getattr(value, "__dict__", ()):
            yield Check(value.preflight_id, value)
