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
    from preflight.records.capacity import Capacity
    from preflight.records.cards import CARDS
    from preflight.records.context import Context
    from preflight.records.errors import ChecksFailed, InputError
    from preflight.records.estimate import Estimate
    from preflight.records.host import Process
    from preflight.records.report import Report
    from preflight.records.result import Fix, Gauge, Result
    from preflight.records.units import MiB, size_text

__version__ = "0.1.0"
__all__ = [
    "CARDS",
    "Capacity",
    "ChecksFailed",
    "Context",
    "Estimate",
    "Fix",
    "Gauge",
    "InputError",
    "MiB",
    "Process",
    "Report",
    "Result",
    "check",
    "fixes_that_fit",
    "own_name",
    "run_checks",
    "size_text",
]

_HOMES = {
    "CARDS": "records.cards",
    "Capacity": "records.capacity",
    "ChecksFailed": "records.errors",
    "Context": "records.context",
    "Estimate": "records.estimate",
    "Fix": "records.result",
    "Gauge": "records.result",
    "InputError": "records.errors",
    "MiB": "records.units",
    "Process": "records.host",
    "Report": "records.report",
    "Result": "records.result",
    "check": "plugins",
    "fixes_that_fit": "fixes.search",
    "own_name": "fixes.writing",
    "run_checks": "api",
    "size_text": "records.units",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'preflight' has no attribute {name!r}")
        return getattr(import_module(f"preflight.{_HOMES[name]}"), name)
