"""The Python environment that the job runs in, read without importing anything from it."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace

from preflight.inputs.files import locate
from preflight.machine.software.choice import choose_environment
from preflight.machine.software.environment import Environment
from preflight.machine.software.extensions import read_extension
from preflight.machine.software.jit import build_folders, built_packages, read_jit
from preflight.machine.software.packages import find_packages, has_cuda_source
from preflight.machine.software.torch_build import Exports, read_torch
from preflight.machine.target import Target
from preflight.records.software import Extension, Jit, Python, Torch
from preflight.records.spec import JobSpec


def probe_software(target: Target) -> tuple[Python, Torch, tuple[Extension, ...] | None, Jit | None]:
    environ = _job_variables(target)
    environment, guessed = choose_environment(target, environ)
    python = Python(environment.version, environment.python, guessed)
    folder = environment.package("torch")
    if not folder and (environment.release_of("torch") or not any(one.is_site for one in environment.folders)):
        return python, Torch(), None, None  # a layout or an import hook that we don't know proves nothing
    torch = read_torch(folder, environment)
    if sys.platform != "linux" or not folder:
        return python, torch, None, None
    builds = build_folders(environment, torch, environ)
    override = environ.get("BNB_CUDA_VERSION")
    cuda = f"{override[:2]}.{override[2:]}" if override else torch.cuda
    with ExitStack() as files:
        exports = Exports(folder, environment, files)
        installed = list(_installed(environment, target.spec, exports, cuda))
        built = (read_extension(package, exports, cuda) for package in built_packages(builds))
        extensions = (*installed, *(replace(extension, jit=True) for extension in built if extension))
    return python, torch, extensions, read_jit(builds, environment, environ)


def _job_variables(target: Target) -> Mapping[str, str]:
    launch = target.spec.value("launch.env") or {}
    # `PYTHONPATH=src:$PYTHONPATH` may reach us unexpanded.
    own = {name: target.environ.get(name, "") for name in launch}
    added = {
        name: text.replace(f"${{{name}}}", own[name]).replace(f"${name}", own[name]) for name, text in launch.items()
    }
    return {**target.environ, **{name: text for name, text in added.items() if "\0" not in text}}


def _installed(environment: Environment, spec: JobSpec, exports: Exports, cuda: str | None) -> Iterator[Extension]:
    required = {name.partition(".")[0] for name in spec.value("requires.extensions") or ()}
    script = locate(spec.value("launch.script"), spec.folders) if spec.script else None
    beside_job = [os.path.dirname(os.path.abspath(script))] if script else []
    if required:
        beside_job = list(dict.fromkeys([*beside_job, os.getcwd(), *map(os.path.abspath, spec.folders)]))
    imported = set(spec.script.imports if spec.script else ())
    packages = find_packages(environment, required, imported, beside_job)
    for package in packages:
        if extension := read_extension(package, exports, cuda):
            yield replace(extension, version=environment.release_of(package.name))
        elif package.name in required:
            yield Extension(package.name, path=package.path, source_only=has_cuda_source(package) or None)
    for name in sorted(required - {package.name for package in packages}):
        if version := environment.release_of(name):  # installed behind an import hook that we cannot follow
            yield Extension(name, version)
