"""Checks on how ranks start and reach each other."""

from . import nccl, rendezvous, fork, ranks  # noqa: F401, I001
