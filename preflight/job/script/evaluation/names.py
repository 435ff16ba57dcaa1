"""The script's own functions, classes and modules, and the names that each can see."""

from __future__ import annotations

import ast
import os
import re
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from preflight.job.scope import Scope, is_unresolved
from preflight.job.script.evaluation.values import Certainty, Table, Value
from preflight.job.script.source import load, parse
from preflight.records.units import KiB

MAX_FILES = 60
MAX_PARSED = 192 * KiB  # of local modules together: parsing is most of the time that a script takes
SMALL_FILE = 6 * KiB

# We know these by their names, so they are not followed even where the job runs inside their repository.
_LIBRARY_NAMES = """torch torchvision timm transformers diffusers trl peft accelerate deepspeed lightning
    pytorch_lightning bitsandbytes datasets numpy tqdm wandb yaml megatron mmengine ultralytics"""
_LIBRARIES = frozenset(_LIBRARY_NAMES.split()) | sys.stdlib_module_names
# A larger module that has none of these neither sets up the training nor changes its arguments.
_SIGNS = (
    r"add_argument|parse_args|@dataclass|DataLoader|optim\.|autocast|GradScaler|from_pretrained|init_process_group"
    r"|Trainer\(|os\.environ|sys\.argv|setattr|import \*|\b(args|opts?|cfg|config|FLAGS)\.\w+ *[-+*/]*=[^=]"
)


@dataclass
class Frame:
    """The names of a module, of a class's body, or of one call of a function."""

    file: str
    names: Table = field(default_factory=Table)
    outer: Frame | None = None
    shared: set[str] = field(default_factory=set)  # declared `global` or `nonlocal`
    star_imports: list[Imported] = field(default_factory=list)
    returned: list[tuple[Value, Certainty]] = field(default_factory=list)
    function: LocalFunction | None = None  # whose call this is
    jumps: int = 0  # how often `return`, `break` or `continue` was met

    def holder_of(self, name: str) -> Frame | None:
        """Return the innermost frame that has this name."""
        frame: Frame | None = self
        while frame and name not in frame.names.entries:
            frame = frame.outer
        return frame

    @property
    def module(self) -> Frame:
        """The frame of the file's own names."""
        return self.outer.module if self.outer else self


class LocalFunction(NamedTuple):
    """A function of the script's own, perhaps with some arguments bound."""

    node: ast.FunctionDef | ast.Lambda
    frame: Frame
    defaults: dict[str, Value]
    decorators: tuple[Value, ...] = ()
    receiver: Value | None = None  # `self`


class LocalClass(NamedTuple):
    """A class of the script's own."""

    node: ast.ClassDef
    attributes: Table
    bases: tuple[Value, ...]
    is_dataclass: bool

    def ancestry(self) -> list[LocalClass]:
        """Return itself and its local bases, the nearest first."""
        found = [self]
        for one in found:
            bases = (base.held for base in one.bases if isinstance(base.held, LocalClass))
            found += [base for base in bases if not any(base is known for known in found)]
        return found

    @property
    def has_unseen_base(self) -> bool:
        """Whether it derives from something of the job's own that we could not follow."""
        return any(base.is_unknown for one in self.ancestry() for base in one.bases)

    def lookup(self, name: str) -> Value | None:
        """Return an attribute of the class or of a local base."""
        return next(filter(None, (one.attributes.get(name) for one in self.ancestry())), None)


class Parent(NamedTuple):
    """What `super()` returned."""

    instance: Value
    classes: list[LocalClass]  # those after the one whose method asked


class Partial(NamedTuple):
    """What `functools.partial` returned."""

    function: Value
    positional: tuple[Value, ...]
    keywords: dict[str, Value]
    has_more: bool


class Imported(NamedTuple):
    """A module, or a name in one, that is looked for only when it is used."""

    name: str
    folder: str | None = None  # of the package that a relative import starts from

    def child(self, name: str) -> Imported:
        """Return a module or name inside it."""
        return self._replace(name=f"{self.name}.{name}".lstrip("."))

    @property
    def is_library(self) -> bool:
        """Whether it is surely not the job's own code."""
        return self.folder is None and self.name.partition(".")[0] in _LIBRARIES


class LocalFiles:
    """Finds and parses the modules beside a script, as far as a budget goes."""

    def __init__(self, script: str, scope: Scope) -> None:
        self._scope = scope
        added = (scope.exported.get("PYTHONPATH") or "").split(os.pathsep)
        self._roots = [os.path.dirname(script), "", *(path for path in added[:4] if not is_unresolved(path))]
        self._found: dict[Imported, str | None] = {}
        self._files, self._characters = MAX_FILES, MAX_PARSED

    def find(self, module: Imported) -> str | None:
        """Return the file of a local module or package, or the folder of one without `__init__.py`."""
        if module not in self._found:
            self._found[module] = self._look_for(module)
        return self._found[module]

    def _look_for(self, module: Imported) -> str | None:
        parent = module.name.rpartition(".")[0]
        if parent and not _is_package(self.find(module._replace(name=parent))):
            return None
        roots = dict.fromkeys(self._roots if module.folder is None else [module.folder])
        stems = [os.path.join(root, *module.name.split(".")) for root in roots]
        files = [path for stem in stems for path in (os.path.join(stem, "__init__.py"), f"{stem}.py")]
        return self._scope.find(*files) or self._scope.find_folder(*stems)

    def text_of(self, file: str) -> str | None:
        """Return a module's text, or None if it cannot be read or too many were."""
        self._files -= 1
        try:
            return load(file, self._scope) if self._files >= 0 else None
        except (OSError, ValueError):
            return None

    def tree_of(self, text: str) -> ast.Module | None:
        """Return a module's syntax, or None if it has a mistake or the budget does not hold it."""
        if len(text) > self._characters:
            return None
        self._characters -= len(text)
        try:
            return parse(text)
        except (SyntaxError, ValueError):
            return None


def _is_package(place: str | None) -> bool:
    return place is not None and (place.endswith("__init__.py") or not place.endswith(".py"))


def is_worth_parsing(file: str, text: str) -> bool:
    """Say whether a module may tell something about the job."""
    return len(text) < SMALL_FILE or file.endswith("__init__.py") or re.search(_SIGNS, text) is not None
