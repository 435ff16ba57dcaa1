"""The Python environment that the job runs in, read without importing anything from it."""

from preflight.machine.target import Target
from preflight.records.software import Extension, Jit, Python, Torch


def probe_software(target: Target) -> tuple[Python, Torch, tuple[Extension, ...] | None, Jit | None]:
    return Python(), Torch(), None, None
