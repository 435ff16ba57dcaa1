"""Whether the packages that a job uses would import: found, in agreement, and with the libraries that they load."""

import os
import re
import sys
from collections.abc import Iterator, Mapping

from preflight.machine.software.environment import Environment
from preflight.machine.software.extensions import bitsandbytes_library
from preflight.machine.software.files import entries, start_of
from preflight.machine.software.loader import Dependency, DynamicLoader, newer_glibc
from preflight.machine.software.packages import is_for_python
from preflight.machine.software.requirements import read_requirements
from preflight.machine.software.shadowing import find_shadowed
from preflight.needs import IMPLICATIONS, PROJECT_FOLDERS, needs_of, packages_used
from preflight.records.arguments import LIBRARIES
from preflight.records.software import BINDINGS, Imports, MissingLibrary, ShadowedLibrary, Torch
from preflight.records.spec import JobSpec

MAX_LISTED = 64

# Looked for whatever the job is, as a snapshot's job or a fix that is tried may imply them.
_ALWAYS_ASKED = ("kernels", "triton", *(rule.package for rule in IMPLICATIONS))
_DRIVER_LIBRARIES = ("libcuda.", "libnvidia-")  # `cuda.libraries` judges these


def read_imports(
    spec: JobSpec, environment: Environment, environ: Mapping[str, str], torch: Torch, on_path: list[str]
) -> Imports:
    """Read what the job uses, and nothing of the rest of the environment. `on_path` is what its launch adds."""
    needs = needs_of(spec, spec.value)
    needed = [need.name for need in needs]
    local = {name.partition(".")[0] for folder in on_path if needed for name in entries(folder)}
    used = [name for name in packages_used(needs, spec.value("train.framework")) if environment.locate(name)]
    asked = dict.fromkeys([*needed, *_ALWAYS_ASKED])
    found = [name for name in asked if name in local or environment.may_import(name)]
    is_whole = not re.search(r"[$`]", environ.get("PYTHONPATH", "")) and environment.is_whole
    requirements = read_requirements(used, environment)

    libraries: list[MissingLibrary] = []
    shadowed = None
    loader = DynamicLoader(environment, environ)
    if sys.platform == "linux" and loader.is_understood and "$" not in environ.get("LD_LIBRARY_PATH", ""):
        libraries, shadowed = _load(used, requirements.indirect, environment, loader, torch)
    if "bitsandbytes" in used:
        libraries += _bitsandbytes(environment, environ, torch)
    arguments: dict[str, str] = {}
    missing_names: tuple[str, ...] = ()
    if spec.library_uses:
        from preflight.machine.software.arguments import read_arguments

        uses = [use for launch in (spec, *spec.other_launches) for use in launch.library_uses]
        own = [name for name in LIBRARIES if any(_hides(folder, name, environment) for folder in on_path)]
        arguments, missing_names = read_arguments(uses, environment, own)
    return Imports(
        found=tuple(found),
        missing=tuple(name for name in asked if name not in found) if is_whole else None,
        off_path=_off_path([name for name in needed if name not in found], spec) or None,
        conflicts=requirements.conflicts,
        missing_libraries=tuple(libraries),
        shadowed=shadowed,
        missing_names=missing_names or None,
        arguments=arguments or None,
    )


def _hides(folder: str, name: str, environment: Environment) -> bool:
    """Say whether a folder of the job holds another module of this name than the environment does."""
    place = os.path.join(folder, name)
    if os.path.realpath(place) == os.path.realpath(environment.package(name) or ""):
        return False
    return os.path.isfile(f"{place}.py") or os.path.isfile(os.path.join(place, "__init__.py"))


def _off_path(missing: list[str], spec: JobSpec) -> dict[str, str]:
    """Look where a project keeps its own packages. A folder without code, such as `wandb/`, is none."""
    roots = dict.fromkeys([os.getcwd(), *map(os.path.abspath, spec.folders)])
    folders = [os.path.join(root, inner).rstrip(os.sep) for inner in PROJECT_FOLDERS for root in roots]
    found: dict[str, str] = {}
    for name in missing:
        for folder in folders:
            place = os.path.join(folder, name)
            if os.path.isfile(f"{place}.py") or _holds_code(place):
                found.setdefault(name, folder)
    return found


def _holds_code(folder: str) -> bool:
    inner = (os.path.join(folder, name) for name, is_folder in entries(folder, MAX_LISTED).items() if is_folder)
    return any(name.endswith(".py") for one in (folder, *inner) for name in entries(one, MAX_LISTED))


def _bitsandbytes(environment: Environment, environ: Mapping[str, str], torch: Torch) -> Iterator[MissingLibrary]:
    folder = environment.package("bitsandbytes")
    if folder and torch.cuda:
        shipped = entries(folder)
        library = bitsandbytes_library(shipped, environment.release_of("bitsandbytes"), torch.cuda, environ)
        if library not in shipped:
            yield MissingLibrary("bitsandbytes", library, "bitsandbytes")


def _load(
    used: list[str], indirect: Mapping[str, str], environment: Environment, loader: DynamicLoader, torch: Torch
) -> tuple[list[MissingLibrary], tuple[ShadowedLibrary, ...]]:
    """Follow the binaries of each package as the loader would, torch's first."""
    users = {name: name for name in used}
    for distribution, user in indirect.items():
        if distribution.startswith("opencv-"):  # its need of libGL is the commonest of these faults
            users.setdefault("cv2", user)
    missing: list[MissingLibrary] = []
    shadowed: tuple[ShadowedLibrary, ...] = ()
    for name, user in users.items():
        binaries = _loaded_at_import(name, environment)
        links = [link for binary in binaries for link in loader.load(binary)]
        missing += _missing(name, user, links, environment)
        if glibc := next(filter(None, map(newer_glibc, binaries)), None):
            missing.append(MissingLibrary(name, f"GLIBC_{glibc}", user))
        if name == "torch":
            shadowed = tuple(find_shadowed(links, loader, environment, torch))
    return missing, shadowed


def _loaded_at_import(name: str, environment: Environment) -> list[str]:
    """List the binaries that importing a package always loads. Its others may be optional, and lack their libraries."""
    place = environment.locate(name)
    if not place or place.endswith(".py"):
        return []
    if place.endswith(".so"):
        return [place]
    if name == "torch":
        return [os.path.join(place, "lib", library) for library in ("libtorch_global_deps.so", "libtorch_python.so")]
    beside = (environment.locate(binding) or "" for binding, package in BINDINGS.items() if package == name)
    if bindings := [path for path in beside if path.endswith(".so")]:
        return bindings
    binaries = [one for one in entries(place) if one.endswith(".so") and is_for_python(one, environment.tag)]
    if not binaries:
        return []
    source = start_of(os.path.join(place, "__init__.py"))
    named = re.findall(rf"^(?:from (?:\.|{name}\.)(\w+) import|from (?:\.|{name}) import (\w+))", source, re.MULTILINE)
    modules = {name, *(first or second for first, second in named)}  # OpenCV loads `cv2/cv2.so` by hand
    return [os.path.join(place, one) for one in binaries if one.partition(".")[0] in modules]


def _missing(name: str, user: str, links: list[Dependency], environment: Environment) -> Iterator[MissingLibrary]:
    for link in links:
        if link.path is None and not link.name.startswith(_DRIVER_LIBRARIES):
            is_bundled = link.name in entries(environment.locate(name) or "")  # its Python code may load that first
            if not is_bundled:
                yield MissingLibrary(name, link.name, user)
