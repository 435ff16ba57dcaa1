"""The Python environment that the job runs in."""

from dataclasses import dataclass

from preflight.records.fieldtypes import Version


@dataclass(frozen=True)
class Python:
    version: Version | None = None
    path: str | None = None
    guessed: bool | None = None  # neither `--python` nor the launch command chose it


@dataclass(frozen=True)
class Torch:
    installed: bool | None = None
    version: Version | None = None
    flavour: str | None = None  # cuda, cpu, rocm or xpu
    cuda: Version | None = None
    archs: tuple[str, ...] | None = None
    nccl: Version | None = None


@dataclass(frozen=True)
class Extension:
    name: str | None = None
    archs: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Jit:
    """What building an extension at launch would find."""

    nvcc: Version | None = None
