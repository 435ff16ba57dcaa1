"""The Python environment that the job runs in."""

from collections.abc import Mapping
from typing import NamedTuple

from preflight.records.fieldtypes import Capability, Version
from preflight.records.record import record

# Binaries that are installed beside their package, under a name of their own, and that importing it loads.
BINDINGS: Mapping[str, str] = {
    "causal_conv1d_cuda": "causal_conv1d",
    "flash_attn_2_cuda": "flash_attn",
    "flash_attn_3": "flash_attn_interface",
    "flash_attn_3_cuda": "flash_attn_interface",
    "flash_attn_cuda": "flash_attn",
    "selective_scan_cuda": "mamba_ssm",
}


@record
class Python:
    """The job's interpreter."""

    version: Version | None = None
    path: str | None = None  # an interpreter that can be run
    guessed: bool | None = None  # the job may well run in another environment


@record
class Torch:
    """The build of torch that it would import."""

    installed: bool | None = None
    version: Version | None = None
    flavour: str | None = None  # cuda, cpu, rocm or xpu
    cuda: Version | None = None
    archs: tuple[str, ...] | None = None
    nccl: Version | None = None


class KernelGroup(NamedTuple):
    """The source files of an extension that were compiled for the same targets."""

    archs: tuple[str, ...] | None = None
    files: int | None = None


@record
class Extension:
    """A package with compiled CUDA code, or one that the job requires."""

    name: str | None = None
    version: Version | None = None
    archs: tuple[str, ...] | None = None  # of all its kernels together; empty when it was built without CUDA
    groups: tuple[KernelGroup, ...] | None = None  # only where its kernels differ in their targets
    builds: tuple[Capability, ...] | None = None  # tinycudann keeps a binary per capability and picks one at import
    cuda: Version | None = None  # the major version of the CUDA runtime that it links to
    ptx_needs: Version | None = None  # the CUDA version that a driver needs to compile its PTX
    missing_symbols: tuple[str, ...] | None = None  # the first few that it wants and this torch lacks
    partly_links: bool | None = None  # some of its binaries lack no symbol, and may be the ones that are loaded
    path: str | None = None
    jit: bool | None = None  # it lies in torch's build cache
    source_only: bool | None = None  # the job requires it, and it holds CUDA source and no binary

    @property
    def package(self) -> str:
        """The name by which a job imports it."""
        name = self.name or "an extension"
        return BINDINGS.get(name, name)


class Lock(NamedTuple):
    """A lock in torch's build cache that no process of this machine holds."""

    path: str | None = None
    age_seconds: int | None = None


@record
class Jit:
    """What building an extension at launch would find."""

    nvcc: Version | None = None
    tools: tuple[str, ...] | None = None  # those of nvcc, ninja, cc and c++ that are there
    locks: tuple[Lock, ...] | None = None
    python_headers: bool | None = None  # Python.h is where a compiler will look
    triton_cache: bool | None = None  # Triton has built something here before, and may need no compiler again
    operators: tuple[str, ...] | None = None  # those that DeepSpeed was installed with, already compiled


class Conflict(NamedTuple):
    """A requirement that a distribution declares and the environment does not meet."""

    package: str | None = None
    requires: str | None = None
    specifier: str | None = None
    installed: Version | None = None  # None: it is not installed
    is_enforced: bool | None = None  # the package refuses to be imported
    imported_as: str | None = None  # what the job uses that leads to `package`


class MissingLibrary(NamedTuple):
    """A shared library that a package loads and the loader cannot find."""

    package: str | None = None  # its import name
    library: str | None = None  # or `GLIBC_2.32`, where the system's own is older
    imported_as: str | None = None  # what the job uses that leads to `package`


class ShadowedLibrary(NamedTuple):
    """An older copy of a library that torch would load in place of its own."""

    library: str | None = None
    path: str | None = None
    version: Version | None = None
    wheel: str | None = None  # the distribution that holds torch's own
    wheel_version: Version | None = None
    cause: str | None = None  # LD_LIBRARY_PATH, LD_PRELOAD, or the distribution that overwrote it
    missing_symbol: str | None = None


@record
class Imports:
    """What importing the job's packages would find. A name in neither of the first two fields is unknown."""

    found: tuple[str, ...] | None = None
    missing: tuple[str, ...] | None = None
    off_path: Mapping[str, str] | None = None  # those of the missing that the job's own code holds, with the folder
    conflicts: tuple[Conflict, ...] | None = None
    missing_libraries: tuple[MissingLibrary, ...] | None = None
    shadowed: tuple[ShadowedLibrary, ...] | None = None
    missing_names: tuple[str, ...] | None = None  # that an installed package lacks: `transformers.AdamW`
    arguments: Mapping[str, str] | None = None  # `trl.SFTConfig` gives `output_dir max_length=1024 ...`


@record
class Hub:
    """The Hugging Face Hub as the job would find it."""

    cache: str | None = None  # the folder that downloads go to
    has_token: bool | None = None
    is_offline: bool | None = None
    present: tuple[str, ...] | None = None  # the job's models that need no download
    absent: tuple[str, ...] | None = None
