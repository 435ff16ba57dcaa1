"""Finding the shared libraries of each top-level package, while opening as little as possible."""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from preflight.machine.software.environment import Environment, Folder
from preflight.machine.software.files import entries, start_of
from preflight.records.units import KiB

MAX_DEPTH = 4  # deepspeed/ops/transformer/inference holds the deepest that we know of
MAX_FOLDERS = 200  # of one package
MAX_FOLDER_ENTRIES = 2000
MAX_OWNERS = 3  # distributions that a package may come from

# Never torch extensions. Some hold kernels, but choose among them or fall back to the CPU by rules of their own.
NOT_EXTENSIONS = frozenset(
    """
    _distutils_hack _polars_runtime_32 _yaml aiohttp av botocore catboost charset_normalizer contourpy cryptography
    ctranslate2 cuda cudf cuml cupy cupy_backends cupyx cv2 Cython debugpy faiss fontTools frozenlist functorch google
    grpc h5py hf_xet hypothesis jax_plugins jaxlib jedi kiwisolver lightgbm lightning_fabric llama_cpp llvmlite lxml
    markupsafe matplotlib mpl_toolkits msgpack multidict mypy mypyc ninja numba numpy nvidia onnx onnxruntime open3d
    orjson paddle pandas PIL pip polars preflight preflight_checks propcache psutil pyarrow pydantic_core
    pydevd_plugins pynvml ray regex rpds safetensors scipy sentencepiece setuptools skimage sklearn spacy statsmodels
    sympy taichi tensorflow tensorrt tensorrt_libs thinc tiktoken tokenizers tomli torch torchgen torio tornado triton
    vtkmodules wandb warp xgboost xxhash yaml yarl zmq
    """.split()  # noqa: SIM905
)
_TCNN_BINDINGS = "tinycudann_bindings"  # or `tinycudann_bindings_86` in version 1.6
_NO_BINARIES = frozenset(("__pycache__", "data", "docs", "examples", "include", "test", "tests"))


class Package(NamedTuple):
    """A top-level package and its shared libraries."""

    name: str
    path: str
    binaries: list[str]


def find_packages(
    environment: Environment, required: Set[str], imported: Set[str], beside_job: list[str]
) -> list[Package]:
    """Find those that may hold binaries, and every required one. `beside_job`, only what the job uses counts."""
    beside = (Folder(path, entries(path, MAX_FOLDER_ENTRIES)) for path in beside_job)
    places = [place for folder in beside for place in _in_folder(folder, required, imported)]
    places += [place for folder in environment.folders for place in _in_folder(folder, required)]
    places += _editable(environment)
    found: dict[str, Package] = {}
    for name, path in places:
        if name in found and found[name].binaries:  # the first on the path hides the others
            continue
        binaries = [] if name in NOT_EXTENSIONS else _files_at(path, ".so")
        if binaries or name not in found:
            found[name] = Package(name, path, [one for one in binaries if is_for_python(one, environment.tag)])
    if bindings := [found.pop(stem) for stem in list(found) if stem.startswith(_TCNN_BINDINGS)]:
        binaries = [binary for package in bindings for binary in package.binaries]
        found["tinycudann"] = Package("tinycudann", bindings[0].path, binaries)
    return list(found.values())


def _editable(environment: Environment) -> Iterator[tuple[str, str]]:
    for name, path in environment.editable.items():
        if os.path.isdir(path):
            yield name.partition(".")[0], path
        else:
            folder, stem = os.path.split(path)
            yield from ((name, os.path.join(folder, one)) for one in entries(folder) if one.startswith(f"{stem}."))


def _in_folder(folder: Folder, required: Set[str], only: Set[str] | None = None) -> Iterator[tuple[str, str]]:
    distributions = {name.partition("-")[0].lower(): name for name in folder.names if name.endswith(".dist-info")}
    for entry, is_folder in folder.names.items():
        name = entry if is_folder else entry.partition(".")[0]
        if not name.isidentifier() or not (is_folder or entry.endswith((".so", ".py"))):
            continue
        path = os.path.join(folder.path, entry)
        is_wanted = name in required or name.startswith(_TCNN_BINDINGS)
        if is_wanted or ((only is None or name in only) and _may_hold_kernels(name, entry, folder, distributions)):
            yield name, path


def _may_hold_kernels(name: str, entry: str, folder: Folder, distributions: Mapping[str, str]) -> bool:
    if name in NOT_EXTENSIONS or name in _NO_BINARIES or entry.endswith(".py") or name.endswith("__mypyc"):
        return False
    if not folder.names[entry]:
        return True
    if folder.is_site:
        return not _is_pure(name, folder, distributions)
    return os.path.exists(os.path.join(folder.path, entry, "__init__.py"))  # other folders may be datasets


def _is_pure(package: str, site: Folder, distributions: Mapping[str, str]) -> bool:
    """One small read spares a walk. The distribution may have a longer name: `hydra` comes from `hydra_core`."""
    word = package.lower().strip("_")
    owners = [word] if word in distributions else [name for name in distributions if word in name]
    wheels = (os.path.join(site.path, distributions[owner], "WHEEL") for owner in owners)
    return 0 < len(owners) <= MAX_OWNERS and all("-none-any" in start_of(wheel, KiB) for wheel in wheels)


def has_cuda_source(package: Package) -> bool:
    """Say whether a package holds CUDA source and no binary, and so is built at launch."""
    return not package.binaries and package.name not in NOT_EXTENSIONS and bool(_files_at(package.path, ".cu"))


def _files_at(top: str, suffix: str) -> list[str]:
    if top.endswith(suffix):
        return [top]
    files, queue = [], deque([(top, 1)])
    for _ in range(MAX_FOLDERS):
        if not queue:
            break
        folder, depth = queue.popleft()
        for name, is_folder in entries(folder, MAX_FOLDER_ENTRIES).items():
            if not is_folder and name.endswith(suffix):
                files.append(os.path.join(folder, name))
            elif is_folder and depth < MAX_DEPTH and name.isidentifier() and name not in _NO_BINARIES:
                queue.append((os.path.join(folder, name), depth + 1))
    return files


def is_for_python(binary: str, tag: str | None) -> bool:
    """Say whether this version of Python would import a binary. A source tree may hold builds for several."""
    built_for = re.search(r"\.cpython-(\d+t?)", os.path.basename(binary))
    return not built_for or not tag or built_for[1] == tag.replace(".", "")
