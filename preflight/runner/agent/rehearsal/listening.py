"""Collecting the conditions of the functions that a training step calls, and of the loops that it runs in."""

from __future__ import annotations

import os
import sys
from collections import ChainMap, Counter
from types import CodeType, FrameType
from typing import Any, Callable, Iterable, NamedTuple, Optional, Tuple

from .. import frames
from . import conditions, stack
from .conditions import Mark

MOST_CALLS = (
    4  # of one function, from one place, in a step: callbacks of one class differ, and a dataset's samples do not
)

_Site = Tuple[CodeType, Optional[CodeType], int]  # a function, its caller, and the line that calls it


class Kept(NamedTuple):
    """How much one line has kept so far."""

    amount: int  # items, elements, or the number of a graph's newest node
    is_list: bool
    holds_tensors: bool


class Heard(NamedTuple):
    """What the code of one tick has shown."""

    marks: dict[str, Mark]
    kept: dict[str, Kept]  # by `file:line`


class Listener:
    """Reads each function's conditions as it returns. It hears the user's code and the frameworks that run the loop."""

    def __init__(self, outside_compiler: Callable[[Any], Any] = lambda function: function) -> None:
        """`outside_compiler` wraps a function so that torch.compile leaves it alone."""
        self.clock_lines: set[str] = set()
        self.lines: dict[str, str] = {}  # of each of the user's conditions
        self.watchers: dict[CodeType, Callable[[FrameType], None]] = {}  # told of each call of their code
        self._heard = Heard({}, {})
        self._packages: set[str] = set()
        self._unheard_files: set[str] = set()
        self._wanted: dict[CodeType, bool] = {}
        self._calls: Counter[_Site] = Counter()
        self._decide = outside_compiler(self._decide_on)
        self._read = outside_compiler(self.read)

    def start(self, running: Iterable[FrameType]) -> None:
        """Listen to this thread from now on."""
        self._packages = {_package(frame) for frame in running}
        os.register_at_fork(after_in_child=self.stop)
        self.resume()

    def resume(self) -> None:
        """Listen again."""
        sys.settrace(self.on_call)

    def stop(self) -> None:
        """Listen no longer."""
        sys.settrace(None)

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Ask to be told when this frame returns, if its conditions are wanted."""
        if frame.f_globals.get("__file__") in self._unheard_files:  # far quicker than hashing the code
            return None
        wanted = self._wanted.get(frame.f_code)
        if wanted is None:
            wanted = self._decide(frame)
        if not wanted or self._calls[_site(frame)] >= MOST_CALLS:
            return None
        if frame.f_code in self.watchers:
            self.watchers[frame.f_code](frame)
            return None
        frame.f_trace_lines = False
        return self.on_return

    def on_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Read the frame's conditions."""
        site = _site(frame)
        if event == "return" and self._calls[site] < MOST_CALLS:
            self._calls[site] += 1
            self._read(frame, self._calls[site])
        return self.on_return

    def _decide_on(self, frame: FrameType) -> bool:
        path = frame.f_code.co_filename
        is_framework = _package(frame) in self._packages and not frames.is_machinery(path)
        is_heard = frames.is_users(path) or is_framework or path.endswith("optim/lr_scheduler.py")
        if not is_heard and all(path != code.co_filename for code in self.watchers):
            self._unheard_files.add(path)
        is_heard = is_heard and frame.f_code.co_name != "<module>"  # an import
        self._wanted[frame.f_code] = is_heard and any(conditions.source_of(frame.f_code))
        self._wanted[frame.f_code] |= frame.f_code in self.watchers
        return self._wanted[frame.f_code]

    def read(self, frame: FrameType, call: int = 0) -> None:
        """Work out one frame's conditions and stores."""
        code = frame.f_code
        source = conditions.source_of(code)
        if not any(source):
            return
        names = ChainMap(stack.variables(frame), frame.f_globals)
        is_users, path = frames.is_users(code.co_filename), frames.short(code.co_filename)
        for name, mark in conditions.marks(source, names):
            full_name = f"{path}:{code.co_firstlineno}:{_site(frame)[2] if call else 0}:{call} {name}"
            self._heard.marks[full_name] = mark
            if is_users:
                self.lines[full_name] = f"{path}:{mark.line}"
        for line, target in source.stores if call <= 1 else ():
            if kept := _kept_in(conditions.value_of(target, names)):
                self._heard.kept[f"{path}:{line}"] = kept
        if is_users:
            self.clock_lines.update(f"{path}:{line}" for line in source.clock_lines)

    def take(self, running: Iterable[FrameType]) -> Heard:
        """Return all since the last call, with the conditions of the frames that are still running."""
        for frame in running:
            self.read(frame)
        heard, self._heard = self._heard, Heard({}, {})
        self._calls.clear()
        return heard


def _site(frame: FrameType) -> _Site:
    caller = frame.f_back
    return (frame.f_code, caller.f_code, caller.f_lineno) if caller else (frame.f_code, None, 0)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _kept_in(value: Any) -> Kept | None:
    if hasattr(type(value), "__torch_function__"):
        node = value.grad_fn
        return Kept(node._sequence_nr() if node else value.numel(), False, True)
    if hasattr(type(value), "__array_interface__"):
        return Kept(value.size, False, True)
    if (not isinstance(value, (list, dict, set)) and type(value).__name__ != "deque") or not value:
        return None
    if isinstance(value, (dict, set)):
        return Kept(len(value), False, isinstance(value, dict) and _is_array(next(reversed(dict.values(value)))))
    return Kept(len(value), True, _is_array(value[-1]))


def _is_array(item: Any) -> bool:
    if isinstance(item, (list, tuple, dict)):
        parts = item.values() if isinstance(item, dict) else item
        return any(hasattr(type(part), "shape") for part, _ in zip(parts, range(8)))
    return hasattr(type(item), "shape")
