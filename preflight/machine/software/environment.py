"""Where an interpreter imports from, worked out from its files by the rules of Python's `site` module."""

import os
import re
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from preflight.machine.software.files import entries, start_of
from preflight.records.versions import release

MAX_PTH_FOLDERS = 512


class Folder(NamedTuple):
    """One entry of `sys.path`."""

    path: str
    names: Mapping[str, bool]  # and whether each is a folder
    is_site: bool = False  # packages are installed here, so all that it holds is code


class Environment(NamedTuple):
    python: str
    prefix: str
    tag: str | None  # `3.11`, or `3.13t` without the GIL
    folders: tuple[Folder, ...]  # in the order of import
    editable: Mapping[str, str]  # top-level names that an import hook maps to a path

    @property
    def version(self) -> str | None:
        return self.tag and self.tag.rstrip("t")

    def release_of(self, name: str) -> str | None:
        """The version in the metadata of the distribution with this name."""
        start, kinds = f"{name.lower()}-", (".dist-info", ".egg-info")
        found = (one for folder in self.folders for one in folder.names if one.endswith(kinds))
        return next((one.rpartition(".")[0].split("-")[1] for one in found if one.lower().startswith(start)), None)

    def package(self, name: str) -> str | None:
        """The folder of a regular package."""
        places = [os.path.join(folder.path, name) for folder in self.folders if folder.names.get(name)]
        places += [self.editable[name]] if name in self.editable else []
        return next((place for place in places if os.path.isfile(os.path.join(place, "__init__.py"))), None)


def read_environment(python: str, environ: Mapping[str, str], known: list[str]) -> Environment:
    """`known` are folders that it is known to import from, whatever its files say."""
    venv, settings = _virtual_environment(python)
    real = os.path.realpath(python)
    base = environ.get("PYTHONHOME", "").split(os.pathsep)[0] or _prefix(real)
    if venv and settings.get("home") and _prefix(real) == os.path.realpath(venv):  # the interpreter is a copy
        base = _prefix(os.path.realpath(os.path.join(settings["home"], "python")))  # home may be another venv
    tag = _tag(real, venv or base, settings)
    sites = _site_folders(venv, tag) if venv else []
    if not venv or settings.get("include-system-site-packages", "true").lower() == "true":
        sites += [*_user_site(tag, environ), *_site_folders(base, tag)]
    for prefix in filter(None, environ.get("EBPYTHONPREFIXES", "").split(os.pathsep)):  # EasyBuild's `module load`
        sites.append(os.path.join(prefix, "lib", f"python{tag}", "site-packages"))
    folders = {path: _folder(path) for path in filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))}
    editable: dict[str, str] = {}
    for site in dict.fromkeys(os.path.realpath(path) for path in sites if os.path.isdir(path)):  # lib64 links to lib
        folders[site] = Folder(site, entries(site), is_site=True)
        for path in _pth_folders(folders[site]):
            folders.setdefault(path, _folder(path))
        editable = _editable_packages(folders[site]) | editable
    folders |= {path: _folder(path) for path in known if path not in folders and os.path.realpath(path) not in folders}
    return Environment(python, venv or base, tag, tuple(folders.values()), editable)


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
    return max(filter(None, map(tag_in, entries(os.path.join(prefix, "lib")))), key=release, default=None)


def _site_folders(prefix: str, tag: str | None) -> list[str]:
    layouts = [f"lib64/python{tag}/site-packages", f"lib/python{tag}/site-packages"]
    if prefix == "/usr":  # Debian and Fedora send pip to /usr/local
        layouts = [f"local/{layout}" for layout in layouts] * os.path.exists("/etc/redhat-release") + layouts
    layouts += [f"local/lib/python{tag}/dist-packages", "lib/python3/dist-packages", "Lib/site-packages"]
    return [os.path.join(prefix, layout) for layout in layouts]


def _user_site(tag: str | None, environ: Mapping[str, str]) -> list[str]:
    if environ.get("PYTHONNOUSERSITE", "0") not in ("", "0"):
        return []
    base = environ.get("PYTHONUSERBASE") or os.path.join(home(environ), ".local")
    return [os.path.join(base, "lib", f"python{tag}", "site-packages")]


def home(environ: Mapping[str, str]) -> str:
    return environ.get("HOME") or os.path.expanduser("~")


def _pth_folders(site: Folder) -> list[str]:
    files = [name for name in site.names if name.endswith(".pth") and not name.startswith(".")]
    lines = [line.rstrip() for name in files for line in start_of(os.path.join(site.path, name)).splitlines()]
    paths = [line for line in lines if line and not line.startswith(("#", "import ", "import\t"))]
    return [os.path.normpath(os.path.join(site.path, path)) for path in paths[:MAX_PTH_FOLDERS]]


def _editable_packages(site: Folder) -> dict[str, str]:
    """setuptools writes an import hook for each editable install, with its table on one line."""
    found: dict[str, str] = {}
    for name in site.names:
        if name.startswith("__editable__") and name.endswith("_finder.py"):
            table = re.search(r"^MAPPING\b[^=\n]*= *(\{.*)", start_of(os.path.join(site.path, name)), re.MULTILINE)
            with suppress(ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
                found |= {str(key): str(path) for key, path in literal_eval(table[1] if table else "{}").items()}
    return found
