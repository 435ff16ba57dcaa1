"""Says whether a PyTorch training job will survive on this machine, and what to change if not.

The names in `__all__` are the whole public API. They load on first use, so `import preflight` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from preflight.api import run_checks as run_checks
    from preflight.fixes.search import fixes_that_fit as fixes_that_fit
    from preflight.fixes.writing import own_name as own_name
    from preflight.needs import TRAINERS as TRAINERS
    from preflight.needs import distribution_of as distribution_of
    from preflight.plugins import check as check
    from preflight.records.allocation import Allocation as Allocation
    from preflight.records.arguments import Arguments as Arguments
    from preflight.records.arguments import LibraryUse as LibraryUse
    from preflight.records.arguments import arguments_of as arguments_of
    from preflight.records.capacity import Capacity as Capacity
    from preflight.records.cards import CARDS as CARDS
    from preflight.records.context import Context as Context
    from preflight.records.errors import ChecksFailed as ChecksFailed
    from preflight.records.errors import InputError as InputError
    from preflight.records.estimate import Estimate as Estimate
    from preflight.records.gpu import Driver as Driver
    from preflight.records.gpu import Gpu as Gpu
    from preflight.records.gpu import Health as Health
    from preflight.records.gpu import Link as Link
    from preflight.records.host import Disk as Disk
    from preflight.records.host import IgnoredLine as IgnoredLine
    from preflight.records.host import Network as Network
    from preflight.records.host import Process as Process
    from preflight.records.host import Wsl as Wsl
    from preflight.records.host import WslConfig as WslConfig
    from preflight.records.job import Need as Need
    from preflight.records.live import Outcome as Outcome
    from preflight.records.machine import Machine as Machine
    from preflight.records.measurement import Collective as Collective
    from preflight.records.measurement import Death as Death
    from preflight.records.measurement import Measurement as Measurement
    from preflight.records.measurement import Mismatch as Mismatch
    from preflight.records.measurement import Rehearsal as Rehearsal
    from preflight.records.model import ModelSize as ModelSize
    from preflight.records.report import Report as Report
    from preflight.records.result import Fix as Fix
    from preflight.records.result import Gauge as Gauge
    from preflight.records.result import Result as Result
    from preflight.records.script import ArgumentRefusal as ArgumentRefusal
    from preflight.records.script import ScriptFacts as ScriptFacts
    from preflight.records.software import Conflict as Conflict
    from preflight.records.software import Extension as Extension
    from preflight.records.software import Jit as Jit
    from preflight.records.software import Lock as Lock
    from preflight.records.software import MissingLibrary as MissingLibrary
    from preflight.records.software import ShadowedLibrary as ShadowedLibrary
    from preflight.records.spelling import nearest as nearest
    from preflight.records.timing import Duration as Duration
    from preflight.records.timing import Timing as Timing
    from preflight.records.units import UNLIMITED as UNLIMITED
    from preflight.records.units import GiB as GiB
    from preflight.records.units import MiB as MiB
    from preflight.records.units import count_text as count_text
    from preflight.records.units import duration_text as duration_text
    from preflight.records.units import plural as plural
    from preflight.records.units import shortened as shortened
    from preflight.records.units import size_text as size_text
    from preflight.records.units import time_to_ask as time_to_ask
    from preflight.records.versions import release as release
    from preflight.records.versions import satisfies as satisfies
    from preflight.runtimes import limit_lines as limit_lines

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "api": "run_checks",
    "fixes.search": "fixes_that_fit",
    "fixes.writing": "own_name",
    "needs": "TRAINERS distribution_of",
    "plugins": "check",
    "records.allocation": "Allocation",
    "records.arguments": "Arguments LibraryUse arguments_of",
    "records.capacity": "Capacity",
    "records.cards": "CARDS",
    "records.context": "Context",
    "records.errors": "ChecksFailed InputError",
    "records.estimate": "Estimate",
    "records.gpu": "Driver Gpu Health Link",
    "records.host": "Disk IgnoredLine Network Process Wsl WslConfig",
    "records.job": "Need",
    "records.live": "Outcome",
    "records.machine": "Machine",
    "records.measurement": "Collective Death Measurement Mismatch Rehearsal",
    "records.model": "ModelSize",
    "records.report": "Report",
    "records.result": "Fix Gauge Result",
    "records.script": "ArgumentRefusal ScriptFacts",
    "records.software": "Conflict Extension Jit Lock MissingLibrary ShadowedLibrary",
    "records.spelling": "nearest",
    "records.timing": "Duration Timing",
    "records.units": "GiB MiB UNLIMITED count_text duration_text plural shortened size_text time_to_ask",
    "records.versions": "release satisfies",
    "runtimes": "limit_lines",
}

if not TYPE_CHECKING:
    _HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'preflight' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"preflight.{_HOMES[name]}"), name)
        return value
