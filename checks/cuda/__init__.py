"""Checks on the GPUs, their driver, and the code that has to run on them."""

from . import devices, driver, arch, extensions, jit, libraries, health  # noqa: F401, I001
