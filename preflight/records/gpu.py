"""The GPUs and driver of a machine."""

from collections.abc import Mapping
from dataclasses import dataclass

from preflight.records.fieldtypes import Capability, Size, Version
from preflight.records.host import Process


@dataclass(frozen=True)
class Gpu:
    name: str | None = None
    memory: Size | None = None
    free: Size | None = None
    reserved: Size | None = None  # kept by the driver, so never free
    capability: Capability | None = None
    uuid: str | None = None
    unified: bool | None = None  # shares the host's RAM
    processes: tuple[Process, ...] | None = None


@dataclass(frozen=True)
class Driver:
    version: Version | None = None
    cuda: Version | None = None
    libraries: tuple[str, ...] | None = None


def visible(gpus: tuple[Gpu, ...], env: Mapping[str, str]) -> tuple[Gpu, ...]:
    return gpus
