"""The built-in checks. They arrive by entry point, as anyone's do. The order here is the order of the table."""

from . import job, script, slurm, memory, wsl, cuda, packages, settings, distributed, system, disk, hub, windows, live  # noqa: F401, I001
