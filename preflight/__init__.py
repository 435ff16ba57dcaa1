"""Says whether a PyTorch training job will survive on this machine, and what to change if not.

The names in `__all__` are the whole public API. They load on first use, so `import preflight` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from preflight.api import run_checks
    from preflight.fixes.search import fixes_that_fit
    from preflight.fixes.writing import own_name
    from preflight.plugins import check
    from preflight.records.allocation import Allocation
    from preflight.records.capacity import Capacity
    from preflight.records.cards import CARDS
    from preflight.records.context import Context
    from preflight.records.errors import ChecksFailed, InputError
    from preflight.records.estimate import Estimate
    from preflight.records.gpu import Driver, Gpu, Health, Link
    from preflight.records.host import Disk, Network, Process, Wsl
    from preflight.records.limit_lines import limit_lines
    from preflight.records.live import Outcome
    from preflight.records.machine import Machine
    from preflight.records.measurement import Death, Measurement
    from preflight.records.model import ModelSize
    from preflight.records.needs import TRAINERS, Need, distribution_of
    from preflight.records.report import Report
    from preflight.records.result import Fix, Gauge, Result
    from preflight.records.script import ArgumentRefusal, ScriptFacts
    from preflight.records.software import Conflict, Extension, Jit, Lock, MissingLibrary, ShadowedLibrary
    from preflight.records.spelling import nearest
    from preflight.records.units import UNLIMITED, GiB, MiB, count_text, plural, shortened, size_text
    from preflight.records.versions import release, satisfies
    from preflight.records.wslconfig import IgnoredLine, WslConfig

__version__ = "0.1.0"
__all__ = [
    "CARDS",
    "TRAINERS",
    "UNLIMITED",
    "Allocation",
    "ArgumentRefusal",
    "Capacity",
    "ChecksFailed",
    "Conflict",
    "Context",
    "Death",
    "Disk",
    "Driver",
    "Estimate",
    "Extension",
    "Fix",
    "Gauge",
    "GiB",
    "Gpu",
    "Health",
    "IgnoredLine",
    "InputError",
    "Jit",
    "Link",
    "Lock",
    "Machine",
    "Measurement",
    "MiB",
    "MissingLibrary",
    "ModelSize",
    "Need",
    "Network",
    "Outcome",
    "Process",
    "Report",
    "Result",
    "ScriptFacts",
    "ShadowedLibrary",
    "Wsl",
    "WslConfig",
    "check",
    "count_text",
    "distribution_of",
    "fixes_that_fit",
    "limit_lines",
    "nearest",
    "own_name",
    "plural",
    "release",
    "run_checks",
    "satisfies",
    "shortened",
    "size_text",
]

_HOMES = {
    "Allocation": "records.allocation",
    "ArgumentRefusal": "records.script",
    "CARDS": "records.cards",
    "Capacity": "records.capacity",
    "ChecksFailed": "records.errors",
    "Conflict": "records.software",
    "Context": "records.context",
    "Death": "records.measurement",
    "Disk": "records.host",
    "Driver": "records.gpu",
    "Estimate": "records.estimate",
    "Extension": "records.software",
    "Fix": "records.result",
    "Gauge": "records.result",
    "GiB": "records.units",
    "Gpu": "records.gpu",
    "Health": "records.gpu",
    "IgnoredLine": "records.wslconfig",
    "InputError": "records.errors",
    "Jit": "records.software",
    "Link": "records.gpu",
    "Lock": "records.software",
    "Machine": "records.machine",
    "Measurement": "records.measurement",
    "MiB": "records.units",
    "MissingLibrary": "records.software",
    "ModelSize": "records.model",
    "Need": "records.needs",
    "Network": "records.host",
    "Outcome": "records.live",
    "Process": "records.host",
    "Report": "records.report",
    "Result": "records.result",
    "ScriptFacts": "records.script",
    "ShadowedLibrary": "records.software",
    "TRAINERS": "records.needs",
    "UNLIMITED": "records.units",
    "Wsl": "records.host",
    "WslConfig": "records.wslconfig",
    "check": "plugins",
    "count_text": "records.units",
    "distribution_of": "records.needs",
    "fixes_that_fit": "fixes.search",
    "limit_lines": "records.limit_lines",
    "nearest": "records.spelling",
    "own_name": "fixes.writing",
    "plural": "records.units",
    "release": "records.versions",
    "run_checks": "api",
    "satisfies": "records.versions",
    "shortened": "records.units",
    "size_text": "records.units",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'preflight' has no attribute {name!r}")
        return getattr(import_module(f"preflight.{_HOMES[name]}"), name)
