"""The built-in checks. They arrive by entry point, as anyone's do. The order here is the order of the table."""

# ruff: noqa: F401, I001
from . import job, script, training, slurm, memory, time, wsl, cuda
from . import packages, settings, distributed, system, disk, hub, windows, live
