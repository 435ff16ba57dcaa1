"""The declared requirements of the packages that a job uses, against what is installed."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from preflight.machine.software.environment import Distribution, Environment
from preflight.machine.software.files import start_of
from preflight.needs import distribution_of
from preflight.records.software import Conflict
from preflight.records.spelling import normalized
from preflight.records.units import KiB
from preflight.records.versions import release, satisfies

MAX_HEADER_BYTES = 96 * KiB  # transformers lists 400 requirements of its extras

_REQUIRES_DIST = r"^Requires-Dist: *([\w.-]+) *(?:\[[^\]\n]*\])?([^;@\n]*)(?:; *(.*))?\n"  # but not one by URL
# torch's own libraries have several names, come from conda or the system too, and are often upgraded on purpose.
_TORCH_LIBRARIES = ("nvidia-", "cuda-", "triton", "pytorch-triton")
# Pinned tightly by torch or datasets, and newer than that in many environments that work.
_OFTEN_NEWER = ("dill", "fsspec", "multiprocess", "setuptools", "sympy")


class _Requirement(NamedTuple):
    name: str  # normalized
    specifier: str
    marker: str


class Requirements(NamedTuple):
    """What the job's packages ask for."""

    conflicts: tuple[Conflict, ...]
    indirect: dict[str, str]  # each distribution that they require, with the import name of the first that does


def read_requirements(names: Iterable[str], environment: Environment) -> Requirements:
    """Read the metadata of the packages with these import names, and of no others.

    What those require in turn is left alone, as working environments are full of such conflicts. transformers is the
    exception wherever it is required: it checks its own requirements when it is imported.
    """
    conflicts: list[Conflict] = []
    indirect: dict[str, str] = {}
    waiting = deque((name, name) for name in names)
    seen = {name for name, _ in waiting}
    while waiting:
        name, user = waiting.popleft()
        for requirement in _declared(distribution_of(name), environment):
            required = requirement.name
            indirect.setdefault(required, user)
            if required == "transformers" and required not in seen:
                seen.add(required)
                waiting.append((required, user))
            if conflict := _conflict(name, requirement, environment):
                conflicts.append(conflict._replace(imported_as=user))
    return Requirements(tuple(conflicts), indirect)


def _declared(distribution: str, environment: Environment) -> Iterator[_Requirement]:
    installed = environment.distributions.get(distribution)
    if not installed or not installed.version:
        return
    text = start_of(os.path.join(installed.folder, "METADATA"), MAX_HEADER_BYTES)
    header = text.replace("\r\n", "\n").partition("\n\n")[0] + "\n"
    for name, specifier, marker in re.findall(_REQUIRES_DIST, header, re.MULTILINE):
        if "extra" not in marker:
            yield _Requirement(normalized(name), re.sub(r"[ ()]", "", specifier), marker)


def _conflict(name: str, requirement: _Requirement, environment: Environment) -> Conflict | None:
    required, wanted = requirement.name, requirement.specifier
    if required.startswith(_TORCH_LIBRARIES):
        return None
    installed = environment.distributions.get(required)
    if installed:
        is_met = not wanted or satisfies(installed.version, wanted) is not False or _is_harmless(requirement, installed)
    else:
        is_met = environment.may_import(required.replace("-", "_")) or _has_variant(required, environment)
    if is_met or not _holds(requirement.marker, environment):
        return None
    version = installed.version if installed else None
    is_enforced = name == "transformers" and _transformers_refuses(required, version, environment)
    return Conflict(distribution_of(name), required, wanted, version, is_enforced)


def _is_harmless(requirement: _Requirement, installed: Distribution) -> bool:
    if requirement.name not in _OFTEN_NEWER:
        return False
    bounds = [release(bound) for bound in re.findall(r"\d[\d.]*", requirement.specifier)]
    return release(installed.version) >= max(bounds, default=())


def _holds(marker: str, environment: Environment) -> bool:
    """The job's interpreter may be another than ours; the platform is the same."""
    if not marker:
        return True
    from packaging.markers import Marker

    values = {}
    if environment.version and release(environment.version) != sys.version_info[:2]:
        values = {"python_version": environment.version, "python_full_version": f"{environment.version}.99"}
    with suppress(ValueError, KeyError):  # a marker that pip would not take either
        return Marker(marker).evaluate(values)
    return False


def _has_variant(distribution: str, environment: Environment) -> bool:
    """`opencv-python-headless` stands in for `opencv-python`, and the other way round."""
    stem = distribution.removesuffix("-headless")
    if stem.startswith("opencv"):
        stem = "opencv"
    return any(other == stem or other.startswith(f"{stem}-") for other in environment.distributions)


def _transformers_refuses(distribution: str, version: str | None, environment: Environment) -> bool:
    """It goes by two of its own source files, which people edit to get past the check."""
    folder = environment.package("transformers")
    if not folder:
        return False
    checked = start_of(os.path.join(folder, "dependency_versions_check.py"))
    table = start_of(os.path.join(folder, "dependency_versions_table.py"))
    name = re.escape(distribution)
    wanted = re.search(rf'^\s*"{name}": "{name}([^"]+)"', table, re.MULTILINE)
    is_checked = re.search(rf'^[^#\n]*"{name}"', checked, re.MULTILINE) is not None
    return is_checked and wanted is not None and satisfies(version, wanted[1]) is False
