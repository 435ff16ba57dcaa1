"""Keeping a trace function away from our own code, which it would make several times as slow."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, Callable, TypeVar

_Result = TypeVar("_Result")


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


if sys.version_info >= (3, 11):
    _this_thread = _python_function("PyThreadState_Get", ctypes.c_void_p)
    _suspend = _python_function("PyThreadState_EnterTracing", None, ctypes.c_void_p)
    _resume = _python_function("PyThreadState_LeaveTracing", None, ctypes.c_void_p)


def untraced(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call a function while this thread's trace function, if it has one, is suspended."""
    tracer = sys.gettrace()
    if tracer is None:
        return function(*arguments)
    if sys.version_info >= (3, 11):  # from 3.12, each `settrace` has all running code instrumented anew
        thread = _this_thread()
        _suspend(thread)
        try:
            return function(*arguments)
        finally:
            _resume(thread)
    sys.settrace(None)
    try:
        return function(*arguments)
    finally:
        sys.settrace(tracer)
