"""Says whether a PyTorch training job will survive on this machine, and what to change if not.

The names in `__all__` are the whole public API. They load on first use, so `import preflight` costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from preflight.api import run_checks
    from preflight.plugins import check
    from preflight.records.context import Context
    from preflight.records.errors import ChecksFailed, InputError
    from preflight.records.report import Report
    from preflight.records.result import Fix, Result

__version__ = "0.1.0"
__all__ = ["ChecksFailed", "Context", "Fix", "InputError", "Report", "Result", "check", "run_checks"]

_HOMES = {
    "ChecksFailed": "records.errors",
    "Context": "records.context",
    "Fix": "records.result",
    "InputError": "records.errors",
    "Report": "records.report",
    "Result": "records.result",
    "check": "plugins",
    "run_checks": "api",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'preflight' has no attribute {name!r}")
        return getattr(import_module(f"preflight.{_HOMES[name]}"), name)
