"""Launchers that differ only in what they call their options."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from preflight.job.commands.launchers.builder import Launch, launcher_builder, program_of
from preflight.job.commands.launchers.options import Grammar, scan
from preflight.job.scope import Scope


class _Launcher(NamedTuple):
    options: Mapping[str, str]  # by job key
    grammar: Grammar
    default_ranks: int | str


_LAUNCHERS = {
    "composer": _Launcher(
        {"launch.nproc": "nproc", "launch.master_port": "master_port"},
        Grammar(("verbose", "module_mode"), {"n": "nproc", "v": "verbose", "m": "module_mode"}),
        "auto",
    ),
    "fabric": _Launcher(
        {"launch.nproc": "devices", "launch.nnodes": "num_nodes", "launch.master_port": "main_port"}, Grammar(), 1
    ),
    "colossalai": _Launcher(
        {"launch.nproc": "nproc_per_node", "launch.nnodes": "num_nodes", "launch.master_port": "master_port"},
        Grammar(("module",), {"m": "module"}),
        "auto",
    ),
}
_SPREADING = ("world_size", "hostfile", "host", "hosts")  # they add nodes, of which we do not count how many


def read(name: str, words: Sequence[str], scope: Scope) -> Launch:
    """Read `composer`, `fabric run` or `colossalai run`."""
    launcher, builder = _LAUNCHERS[name], launcher_builder(name, scope)
    scanned = scan(words, launcher.grammar)
    if spreading := next((option for option in _SPREADING if option in scanned.options), None):
        builder.unknown("launch.nnodes", f"{name} is given --{spreading}")
    for key, option in launcher.options.items():
        builder.read(key, scanned.options.get(option))
    # Fabric also takes its options after the script, where we do not look for them.
    builder.assume("launch.nproc", launcher.default_ranks, origin="default" if name == "fabric" else "framework")
    is_module = bool(scanned.options.keys() & {"module", "module_mode"})
    return Launch(builder.spec(), program_of(scanned.rest, is_module))
