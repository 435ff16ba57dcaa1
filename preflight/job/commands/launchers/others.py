"""Launchers that differ only in what they call their options."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from preflight.job.commands.launchers.builder import LauncherReading, launcher_builder, program_of
from preflight.job.commands.launchers.options import Grammar, scan, take_options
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
_FABRIC_OPTIONS = ("accelerator", "strategy", "node_rank", "main_address", "precision")
_SPREADING = ("world_size", "hostfile", "host", "hosts")  # they add nodes, of which we do not count how many


def read(name: str, words: Sequence[str], scope: Scope) -> LauncherReading:
    """Read `composer`, `fabric run` or `colossalai run`."""
    launcher, builder = _LAUNCHERS[name], launcher_builder(name, scope)
    scanned = scan(words, launcher.grammar)
    options, rest = scanned.options, scanned.rest
    if name == "fabric":  # it also takes its options after the script
        later, rest = take_options(rest, (*launcher.options.values(), *_FABRIC_OPTIONS))
        options |= later
    if spreading := next((option for option in _SPREADING if option in options), None):
        builder.unknown("launch.nnodes", f"{name} is given --{spreading}")
    for key, option in launcher.options.items():
        builder.read(key, options.get(option))
    builder.assume("launch.nproc", launcher.default_ranks)
    return LauncherReading(builder.spec(), program_of(rest, is_module=bool(options.keys() & {"module", "module_mode"})))
