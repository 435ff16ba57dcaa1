"""The Python environment that the job runs in, read without importing or running anything of it."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace

from preflight.inputs.files import locate
from preflight.machine.software.choice import choose_environment
from preflight.machine.software.environment import Environment
from preflight.machine.software.extensions import bitsandbytes_library, read_extension
from preflight.machine.software.imports import read_imports
from preflight.machine.software.jit import build_folders, built_packages, read_jit
from preflight.machine.software.packages import Package, find_packages, has_cuda_source
from preflight.machine.software.torch_build import Exports, read_torch
from preflight.machine.target import Target
from preflight.records.machine import Machine
from preflight.records.software import Extension, Python, Torch
from preflight.records.spec import JobSpec

_PLAIN_LAUNCHERS = ("none", "torchrun", "accelerate", "srun", "mpirun")


def probe_software(target: Target) -> Machine:
    """Return a machine of which only the Python environment is known."""
    environ = target.job_environ
    environment, guessed = choose_environment(target, environ)
    machine = Machine(python=Python(environment.version, environment.python, guessed))
    folder = environment.package("torch")
    has_site = any(one.is_site for one in environment.folders)
    if not folder and ("torch" in environment.distributions or not has_site):
        return machine  # a layout or an import hook that we don't know proves nothing
    torch = read_torch(folder, environment)
    versions = {name: one.version for name, one in sorted(environment.distributions.items()) if one.version}
    imports = read_imports(target.spec, environment, environ, torch, _added_by_the_launch(target.spec, environ))
    machine = replace(machine, torch=torch, packages=versions, imports=imports)
    if sys.platform != "linux" or not folder:
        return machine
    builds = build_folders(environment, torch, environ)
    with ExitStack() as files:
        exports = Exports(folder, environment, files)
        extensions = list(_installed(environment, target.spec, exports, torch, environ))
        for package in built_packages(builds):
            if extension := read_extension(package, exports):
                extensions.append(replace(extension, jit=True))
    return replace(machine, extensions=tuple(extensions), jit=read_jit(builds, environment, environ))


def _script_folder(spec: JobSpec) -> list[str]:
    path = spec.value("launch.script")
    script = locate(path, spec.folders) if path and spec.script else None
    return [os.path.dirname(os.path.realpath(script))] if script else []


def _job_folders(spec: JobSpec) -> list[str]:
    """List where the job's own code may lie."""
    return list(dict.fromkeys([*_script_folder(spec), os.getcwd(), *map(os.path.abspath, spec.folders)]))


def _added_by_the_launch(spec: JobSpec, environ: Mapping[str, str]) -> list[str]:
    """Python puts a script's own folder on the path; with `-m`, the working directory. Other launchers may add more.

    A relative or empty entry of PYTHONPATH follows the job's working directory, which a `cd` may have changed.
    """
    is_plain = spec.script and not spec.script.runs_as_module and spec.value("launch.launcher") in _PLAIN_LAUNCHERS
    folders = _script_folder(spec) if is_plain else _job_folders(spec)
    if environ.get("PYTHONPATH"):
        listed = [os.path.expanduser(entry) for entry in environ["PYTHONPATH"].split(os.pathsep)]
        folders += [os.path.join(folder, entry) for entry in listed for folder in _job_folders(spec)]
    return list(dict.fromkeys(folders))


def _installed(
    environment: Environment, spec: JobSpec, exports: Exports, torch: Torch, environ: Mapping[str, str]
) -> Iterator[Extension]:
    required = {name.partition(".")[0] for name in spec.value("requires.extensions") or ()}
    beside_job = _job_folders(spec) if required else _script_folder(spec)
    imported = set(spec.script.imports if spec.script else ())
    packages = find_packages(environment, required, imported, beside_job)
    for package in packages:
        version = environment.release_of(package.name)
        if package.name == "bitsandbytes":
            package = _with_chosen_library(package, version, torch, environ)
        if extension := read_extension(package, exports):
            yield replace(extension, version=version)
        elif package.name in required:
            yield Extension(package.name, path=package.path, source_only=has_cuda_source(package) or None)
    for name in sorted(required - {package.name for package in packages}):
        if version := environment.release_of(name):  # installed behind an import hook that we cannot follow
            yield Extension(name, version)


def _with_chosen_library(package: Package, version: str | None, torch: Torch, environ: Mapping[str, str]) -> Package:
    shipped = {os.path.basename(path): path for path in package.binaries}
    chosen = bitsandbytes_library(shipped, version, torch.cuda, environ) if torch.cuda else None
    return package._replace(binaries=[path for name, path in shipped.items() if name == chosen])
