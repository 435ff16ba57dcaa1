"""Where an interpreter imports from, worked out from its files by the rules of Python's `site` module."""

import os
import re
import sys
from ast import literal_eval
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from preflight.machine.software.files import entries, start_of
from preflight.needs import NOT_IN_EVERY_PYTHON
from preflight.records.record import record
from preflight.records.spelling import normalized
from preflight.records.versions import release

MAX_FOLDERS = 512

_MODULE_SUFFIXES = (".py", ".pyc", ".so", ".pyd")


class Folder(NamedTuple):
    """One entry of `sys.path`."""

    path: str
    names: Mapping[str, bool]  # and whether each is a folder
    is_site: bool = False  # packages are installed here, so all that it holds is code


class Distribution(NamedTuple):
    """An installed distribution, known by the name of its metadata folder."""

    version: str | None  # None where an upgrade has left the metadata of two versions
    folder: str


@record
class Environment:
    """An interpreter and all that it imports from."""

    python: str
    prefix: str
    base: str  # the installation that holds the standard library; `prefix` outside a virtual environment
    tag: str | None  # `3.11`, or `3.13t` without the GIL
    folders: tuple[Folder, ...]  # in the order of import
    editable: Mapping[str, str]  # top-level names that an import hook maps to a path
    start_up_code: str  # the lines of `.pth` files that Python runs, but for those that were followed

    @property
    def version(self) -> str | None:
        """Python's version, such as `3.13`."""
        return self.tag and self.tag.rstrip("t")

    @cached_property
    def distributions(self) -> dict[str, Distribution]:
        """All that are installed, by normalized name. No file is opened."""
        found: dict[str, Distribution] = {}
        for folder in reversed(self.folders):
            found |= _distributions_in(folder)
        return found

    @property
    def is_whole(self) -> bool:
        """Whether `folders` is all of the path. Zip files are not looked into, and start-up code is not run."""
        if any(folder.path.endswith((".zip", ".egg", ".whl")) and not folder.names for folder in self.folders):
            return False
        custom = [start_of(self._modules[name]) for name in ("sitecustomize", "usercustomize") if name in self._modules]
        return not any(re.search(r"sys\.path\b|addsitedir", code) for code in (self.start_up_code, *custom))

    def release_of(self, name: str) -> str | None:
        """Return the version of the distribution with this name."""
        distribution = self.distributions.get(normalized(name))
        return distribution.version if distribution else None

    def package(self, name: str) -> str | None:
        """Find the folder of a regular package."""
        places = [os.path.join(folder.path, name) for folder in self.folders if folder.names.get(name)]
        if name in self.editable:
            places.append(self.editable[name])
        return next((place for place in places if os.path.isfile(os.path.join(place, "__init__.py"))), None)

    def locate(self, name: str) -> str | None:
        """Find the folder or the file that a top-level name imports. A namespace package has none."""
        return self.package(name) or self._modules.get(name)

    def may_import(self, name: str) -> bool:
        """Say whether anything here may answer to a top-level name. False means that importing it fails."""
        if name in self._modules or any(name in folder.names for folder in self.folders):
            return True
        if normalized(name) in self.distributions or any(one.partition(".")[0] == name for one in self.editable):
            return True
        if name == "distutils" and "setuptools" in self.distributions:
            return True
        if name in NOT_IN_EVERY_PYTHON and "os" not in self._standard_library:  # it is zipped, or lies elsewhere
            return True
        return name in self._standard_library or re.search(rf"""['"]{re.escape(name)}['".]""", self._hooks) is not None

    @cached_property
    def _modules(self) -> dict[str, str]:
        return {
            name.partition(".")[0]: os.path.join(folder.path, name)
            for folder in reversed(self.folders)
            for name in folder.names
            if name.endswith(_MODULE_SUFFIXES)
        }

    @cached_property
    def _standard_library(self) -> set[str]:
        """An older Python has modules that ours has dropped, such as `imp`."""
        folders = (f"lib/python{self.tag}", f"lib64/python{self.tag}", f"lib/python{self.tag}/lib-dynload", "Lib")
        return {name.partition(".")[0] for folder in folders for name in entries(os.path.join(self.base, folder))}

    @cached_property
    def _hooks(self) -> str:
        """The code that editable installs run at start-up. Each build backend has its own, which names its packages."""
        return "\n".join(
            start_of(os.path.join(folder.path, name))
            for folder in self.folders
            for name in folder.names
            if folder.is_site and "editable" in name and name.endswith((".py", ".pth"))
        )


def _distributions_in(folder: Folder) -> dict[str, Distribution]:
    found: dict[str, Distribution] = {}
    for entry in folder.names:
        stem, _, kind = entry.rpartition(".")
        if kind in ("dist-info", "egg-info"):
            name, version, *_ = *stem.split("-"), None
            name = normalized(name or "")
            is_leftover = name in found and found[name].version != version
            found[name] = Distribution(None if is_leftover else version, os.path.join(folder.path, entry))
    return found


def read_environment(python: str, environ: Mapping[str, str], known: list[str]) -> Environment:
    """Work out an interpreter's path. `known` are folders that it imports from, whatever its files say."""
    venv, settings = _virtual_environment(python)
    real = os.path.realpath(python)
    base = environ.get("PYTHONHOME", "").split(os.pathsep)[0] or _prefix(real)
    if venv and settings.get("home") and _prefix(real) == os.path.realpath(venv):  # the interpreter is a copy
        base = _prefix(os.path.realpath(os.path.join(settings["home"], "python")))  # home may be another venv
    tag = _tag(real, venv or base, settings)
    sites = _site_folders(venv, tag) if venv else []
    if not venv or settings.get("include-system-site-packages", "true").lower() == "true":
        sites += [*_user_sites(tag, environ), *_site_folders(base, tag)]
    for prefix in filter(None, environ.get("EBPYTHONPREFIXES", "").split(os.pathsep)):  # EasyBuild's `module load`
        sites.append(os.path.join(prefix, "lib", f"python{tag}", "site-packages"))
    folders = {path: _folder(path) for path in filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))}
    code = _add_sites(sites, folders)
    editable: dict[str, str] = {}
    for folder in folders.values():
        editable = _editable_packages(folder) | editable
    folders |= {path: _folder(path) for path in known if path not in folders and os.path.realpath(path) not in folders}
    return Environment(python, venv or base, base, tag, tuple(folders.values()), editable, code)


def _add_sites(sites: list[str], folders: dict[str, Folder]) -> str:
    """Add site folders and what their `.pth` files name. Return the code in those files that was not followed."""
    waiting, seen, code = deque(sites), set(), []
    while waiting and len(folders) < MAX_FOLDERS:
        site = os.path.realpath(waiting.popleft())  # lib64 links to lib
        if site in seen or not os.path.isdir(site):
            continue
        seen.add(site)
        folders[site] = Folder(site, entries(site), is_site=True)
        for line in _pth_lines(folders[site])[:MAX_FOLDERS]:
            if chained := re.fullmatch(r"""import site; *site\.addsitedir\(['"](/[^'"\0]*)['"]\);?""", line):
                waiting.append(chained[1])
            elif line.startswith(("import ", "import\t")):
                code.append(line)
            elif (path := os.path.normpath(os.path.join(site, line))) not in folders:
                folders[path] = _folder(path)
    return "\n".join(code)


def _folder(path: str) -> Folder:
    is_site = path.rstrip("/").endswith(("site-packages", "dist-packages", ".egg"))
    return Folder(os.path.abspath(path), entries(path), is_site)


def _prefix(python: str) -> str:
    folder = os.path.dirname(python)
    return os.path.dirname(folder) if os.path.basename(folder) in ("bin", "libexec", "Scripts") else folder


def _virtual_environment(python: str) -> tuple[str | None, dict[str, str]]:
    beside = os.path.dirname(python)
    for folder in (os.path.dirname(beside), beside):
        if text := start_of(os.path.join(folder, "pyvenv.cfg")):
            pairs = (line.partition("=") for line in text.splitlines())
            return os.path.dirname(beside), {key.strip().lower(): value.strip() for key, _, value in pairs}
    return None, {}


def _tag(real: str, prefix: str, settings: Mapping[str, str]) -> str | None:
    def tag_in(name: str) -> str | None:
        match = re.fullmatch(r"python(\d\.\d{1,2}t?)[dm]?", name)
        return match[1] if match else None

    if named := tag_in(os.path.basename(real)):
        return named
    if stated := release(settings.get("version") or settings.get("version_info"))[:2]:
        return ".".join(map(str, stated))
    if real.endswith(".exe"):  # only its DLL has the version in its name
        libraries = (re.fullmatch(r"python(\d)(\d{1,2})\.dll", name) for name in entries(prefix))
        return next((f"{match[1]}.{match[2]}" for match in libraries if match), None)
    return max(filter(None, map(tag_in, entries(os.path.join(prefix, "lib")))), key=release, default=None)


def _site_folders(prefix: str, tag: str | None) -> list[str]:
    layouts = [f"lib64/python{tag}/site-packages", f"lib/python{tag}/site-packages"]
    if prefix == "/usr" and os.path.exists("/etc/redhat-release"):  # it sends pip to /usr/local, as Debian does
        layouts = [*(f"local/{layout}" for layout in layouts), *layouts]
    layouts += [f"local/lib/python{tag}/dist-packages", "lib/python3/dist-packages", "Lib/site-packages"]
    return [os.path.join(prefix, layout) for layout in layouts]


def _user_sites(tag: str | None, environ: Mapping[str, str]) -> list[str]:
    if environ.get("PYTHONNOUSERSITE", "0") not in ("", "0"):
        return []
    if sys.platform == "win32":
        base = environ.get("PYTHONUSERBASE") or os.path.join(environ.get("APPDATA", home(environ)), "Python")
        return [os.path.join(base, f"Python{tag}".replace(".", ""), "site-packages")]
    base = environ.get("PYTHONUSERBASE") or os.path.join(home(environ), ".local")
    sites = [os.path.join(base, "lib", f"python{tag}", "site-packages")]
    if sys.platform == "darwin":
        sites.append(f"{home(environ)}/Library/Python/{tag}/lib/python/site-packages")
    return sites


def home(environ: Mapping[str, str]) -> str:
    """Return the job's home folder."""
    return environ.get("HOME") or os.path.expanduser("~")


def _pth_lines(site: Folder) -> list[str]:
    files = [name for name in site.names if name.endswith(".pth") and not name.startswith(".")]
    lines = [line.rstrip() for name in files for line in start_of(os.path.join(site.path, name)).splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def _editable_packages(site: Folder) -> dict[str, str]:
    """setuptools writes an import hook for each editable install, with its table on one line."""
    found: dict[str, str] = {}
    for name in site.names:
        if name.startswith("__editable__") and name.endswith("_finder.py"):
            table = re.search(r"^MAPPING\b[^=\n]*= *(\{.*)", start_of(os.path.join(site.path, name)), re.MULTILINE)
            with suppress(ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
                found |= {str(key): str(path) for key, path in literal_eval(table[1] if table else "{}").items()}
    return found
