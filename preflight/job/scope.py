"""The surroundings of a command: its variables, its folder, and the files that it can see."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from preflight.inputs.deadline import Stalled, within
from preflight.inputs.files import READ_SECONDS, open_regular, read_text
from preflight.records.errors import InputError
from preflight.records.source import Source

MAX_PATH = 4096
MAX_PARENTS = 6  # folders above a config in which its project's root is looked for

_NOTHING: Mapping[str, str] = MappingProxyType({})


def is_unresolved(word: str) -> bool:
    """Say whether a word holds what only the run or a template fills in: `$X`, `<NAME>`, `{{ name }}`."""
    return "$" in word or "{{" in word or ("<" in word and re.search(r"<[\w -]{1,99}>", word) is not None)


class Scope(NamedTuple):
    """The job's variables and files. Every reader is handed one, and asks nothing else."""

    inherited: Mapping[str, str] = _NOTHING  # from our own process, or from the scheduler
    exported: Mapping[str, str] = _NOTHING  # by the job itself; a value that we cannot know is unresolved
    removed: frozenset[str] = frozenset()  # by the job itself, from those that it inherits
    is_local: bool = False  # the job will see this host's home folder and programs
    in_container: bool = False  # so a file that we cannot find may well be in the image
    file: str = ""  # the job script or manifest that holds the command
    folders: tuple[str, ...] = ("",)  # where relative paths are tried, in order
    is_folder_known: bool = True  # false after a `cd` to one that only the run knows
    mounted: Mapping[str, str] = _NOTHING  # the text of files that a manifest supplies, by their path
    binds: tuple[tuple[str, str], ...] = ()  # a container's folders, each with the one of ours that it shows
    python_wrapper: str | None = None  # `uv run`, `conda activate`: it picks an environment that we cannot see
    installer: str | None = None  # `pip install`: it has changed the environment since we looked
    unseen: str | None = None  # the first command whose effects we did not follow

    @classmethod
    def of_this_host(cls) -> "Scope":
        """Return the scope of a command that is typed here."""
        return cls(inherited=dict(os.environ), is_local=True)

    def variable(self, name: str) -> str | None:
        """Return a variable's value as the job finds it, or None if it is not set."""
        return self.exported.get(name, self.inherited.get(name))

    def exporting(self, variables: Mapping[str, str]) -> "Scope":
        """Return the scope after the job has set these variables."""
        return self._replace(exported={**self.exported, **variables}, removed=self.removed.difference(variables))

    def inheriting(self, variables: Mapping[str, str]) -> "Scope":
        """Return the scope after a scheduler has set these variables."""
        return self._replace(inherited={**self.inherited, **variables})

    def without(self, names: Collection[str]) -> "Scope":
        """Return the scope after the job has removed these variables."""
        inherited = {name: value for name, value in self.inherited.items() if name not in names}
        exported = {name: value for name, value in self.exported.items() if name not in names}
        return self._replace(inherited=inherited, exported=exported, removed=self.removed.union(names))

    def entering(self, folder: str) -> "Scope":
        """Return the scope after `cd`. Earlier folders are still tried: the new one may exist only where it runs."""
        if is_unresolved(folder) or len(folder) > MAX_PATH or len(self.folders[0]) > MAX_PATH:
            return self._replace(is_folder_known=False)
        inside = (os.path.normpath(os.path.join(base, os.path.expanduser(folder))) for base in self.folders[:2])
        return self._replace(folders=tuple(dict.fromkeys((*inside, *self.folders[-2:]))))

    def holding(self, path: str, text: str) -> "Scope":
        """Return the scope with a file that the job itself supplies."""
        return self._replace(mounted={**self.mounted, os.path.normpath(os.path.join(self.folders[0], path)): text})

    def source(self, name: str) -> Source:
        """Return the source of an option or a variable of the command."""
        return Source("command", name, self.file)

    def located(self, text: str) -> str:
        """Start a message with the file that it is about."""
        return f"{self.file}: {text}" if self.file else text

    def beside(self, file: str) -> "Scope":
        """Return the scope of the paths that a config names: they are also tried from its folder upwards.

        Recipes name their files from the root of their repository.
        """
        above = [os.path.dirname(file) or "."]
        while len(above) <= MAX_PARENTS:
            above.append(os.path.normpath(os.path.join(above[-1], "..")))
        return self._replace(folders=tuple(dict.fromkeys((*self.folders, *above))))

    def find(self, *paths: str) -> str | None:
        """Return the place of the first regular file among these names."""
        return self._first(paths, self._holds)

    def surely_finds(self, path: str) -> bool:
        """Say whether the file that we find is the one that the job will. A container's may be in its image."""
        place = self._replace(folders=self.folders[:1]).find(path)
        if place is None or not (self.is_folder_known or os.path.isabs(path)):
            return False
        inside = os.path.normpath(os.path.join(self.folders[0], path))
        return not self.in_container or place in self.mounted or place != inside

    def find_folder(self, *paths: str) -> str | None:
        """Return the place of the first folder among these names."""
        return self._first(paths, os.path.isdir)

    def _first(self, paths: Iterable[str], is_there: Callable[[str], bool]) -> str | None:
        known = (os.path.expanduser(path) for path in paths if not is_unresolved(path) and "\0" not in path)
        inside = (os.path.normpath(os.path.join(folder, path)) for path in known for folder in self.folders)
        places = [self._outside(place) for place in dict.fromkeys(inside)]
        try:
            return within(READ_SECONDS, lambda: next(filter(is_there, places), None))
        except Stalled:
            return None

    def _outside(self, place: str) -> str:
        for inside, outside in sorted(self.binds, reverse=True):
            if place not in self.mounted and f"{place}/".startswith(f"{inside}/"):
                return os.path.normpath(outside + place[len(inside) :])
        return place

    def _holds(self, place: str) -> bool:
        return place in self.mounted or os.path.isfile(place)

    def read(self, path: str) -> tuple[str, str]:
        """Return the place and text of a file that the command names. Raises InputError."""
        place = self.find(path)
        if place is None:
            why = "its path is not known yet" if is_unresolved(path) else "no such file here"
            raise InputError(f"{path}: {why}")
        return place, self.mounted[place] if place in self.mounted else read_text(place)

    def has_dos_line_ends(self, place: str) -> bool:
        """Say whether a file that was read has CR LF line ends, which `read` hides."""
        try:
            with open_regular(place) as file:
                return b"\r\n" in file.read(MAX_PATH)
        except (OSError, ValueError):
            return False
