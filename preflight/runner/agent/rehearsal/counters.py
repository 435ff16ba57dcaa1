"""Finding all that says how far a script has come: whole numbers, iterators and growing lists."""

from __future__ import annotations

import gc
import itertools
import operator
import sys
from collections import deque
from functools import lru_cache
from types import FrameType, GeneratorType, SimpleNamespace
from typing import Any, Iterable, Iterator, cast

from .. import frames
from . import stack

MOST_OBJECTS = 20_000
MOST_DEPTH = 8
MOST_FOLLOWED_ITEMS = 32  # a longer list is data, and not a list of callbacks or schedulers
MOST_FOLLOWED_KEYS = 500
MOST_PADDED_NUMBERS, MOST_PADDED_OBJECTS = 2_000_000, 20_000

_DISPLAYS = ("rich", "tensorboard", "tensorboardX", "wandb", "mlflow", "matplotlib")
_RANGE_ITERATOR = type(iter(range(0)))
_WRAPPERS = (zip, map, filter, itertools.chain, itertools.cycle, itertools.zip_longest, itertools.takewhile)


class Counter:
    """Something that may rise as the run goes on. `room` is how far it may be moved, where it has an end."""

    value: int
    room: int | None = None
    is_number = is_iterator = False
    drives_loop = False  # it is the very iterator of a `for` loop that is running

    def advance(self, amount: int) -> None:
        """Move it on, as if the script had."""
        raise NotImplementedError


class _Number(Counter):
    is_number = True

    def __init__(self, holder: Any, name: Any, value: int) -> None:
        self._holder, self._name, self.value = holder, name, value

    def advance(self, amount: int) -> None:
        if isinstance(self._holder, FrameType):
            stack.assign(self._holder, self._name, self.value + amount)
        else:
            self._holder[self._name] = self.value + amount


class _Length(Counter):
    """A list grows by copies of its latest items, so that the script finds as many as it expects."""

    def __init__(self, items: Any) -> None:
        self._items, self.value = items, len(items)
        longest = getattr(items, "maxlen", None)
        is_window_of_numbers = longest and items and isinstance(items[-1], (int, float))  # which takes no memory
        self.room = None if longest is None or is_window_of_numbers else max(longest - len(items) - 1, 0)

    def advance(self, amount: int) -> None:
        last = self._items[-1]
        most = MOST_PADDED_NUMBERS if isinstance(last, (int, float, str)) else MOST_PADDED_OBJECTS
        self._items.extend([last] * min(amount, most))


class _Sequence(Counter):
    """An iterator that knows how many items it has left."""

    is_iterator = True

    def __init__(self, iterator: Any) -> None:
        left = operator.length_hint(iterator)
        self._iterator, self.value, self.room = iterator, -left, max(left - 1, 0)

    def advance(self, amount: int) -> None:
        iterator: Any = self._iterator
        if type(iterator) is _RANGE_ITERATOR:
            iterator.__setstate__((iterator.__reduce__()[2] or 0) + amount)  # type: ignore[attr-defined, operator]
        else:
            next(itertools.islice(iterator, amount, amount), None)


class _Count(_Sequence):
    def __init__(self, iterator: Any) -> None:
        self._iterator, self.value = iterator, int(repr(iterator)[len("count(") : -1])


class _Index(Counter):
    """The count that `enumerate` or `islice` keeps."""

    is_iterator = True

    def __init__(self, word: Any, end: int = -1) -> None:
        self._word, self.value = word, word.value
        self.room = None if end < 0 else max(end - word.value - 1, 0)

    def advance(self, amount: int) -> None:
        self._word.value += amount


def find(running: Iterable[FrameType]) -> dict[str, Counter]:
    """Return the counters that these frames, innermost first, can reach. Each is named by the way to it."""
    search = _Search()
    for depth, frame in enumerate(reversed(list(running))):
        name = f"{depth}:{frame.f_code.co_name}"
        search.add_frame(name, frame, 0, drives_loops=True)
        if frames.is_users(frame.f_code.co_filename):
            search.pending.append((frame.f_code.co_filename, frame.f_globals, 0))
    return search.run()


class _Search:
    """Goes through the objects breadth first, so that each has its shortest way."""

    def __init__(self) -> None:
        self.pending: deque[tuple[str, Any, int]] = deque()
        self._found: dict[str, Counter] = {}
        self._seen: set[int] = set()
        self._drivers: set[int] = set()

    def add_frame(self, path: str, frame: FrameType, depth: int, drives_loops: bool = False) -> None:
        for number, iterator in enumerate(stack.loop_iterators(frame)):
            self.pending.append((f"{path}.for{number}", iterator, depth))
            if drives_loops:
                self._drivers.add(id(iterator))
        for number, items in enumerate(stack.lists_being_built(frame)):
            self.pending.append((f"{path}.list{number}", items, depth))
        if frame.f_code.co_name != "<module>":
            self._add_items(path, frame, stack.variables(frame).items(), depth)

    def _add_items(self, path: str, holder: Any, items: Iterable[tuple[Any, Any]], depth: int) -> None:
        for name, value in items:
            if type(value) is int:
                if holder is not None:
                    self._found[f"{path}.{name}"] = _Number(holder, name, value)
            elif _may_hold_counters(cast(Any, type(value))) and isinstance(name, (str, int)):
                self.pending.append((f"{path}.{name}", value, depth))

    def run(self) -> dict[str, Counter]:
        while self.pending and len(self._seen) < MOST_OBJECTS:
            path, value, depth = self.pending.popleft()
            if id(value) in self._seen or depth > MOST_DEPTH:
                continue
            self._seen.add(id(value))
            if counter := _counter_of(value):
                counter.drives_loop = id(value) in self._drivers
                self._found[path] = counter
            self._add_parts(path, value, depth + 1)
        return self._found

    def _add_parts(self, path: str, value: Any, depth: int) -> None:
        kind: Any = type(value)
        if issubclass(kind, dict):
            if dict.__len__(value) <= MOST_FOLLOWED_KEYS:
                self._add_items(path, value, list(dict.items(value)), depth)
        elif kind in (list, tuple):
            if len(value) <= MOST_FOLLOWED_ITEMS:
                self._add_items(path, None, enumerate(value), depth)
        elif kind is GeneratorType:
            if value.gi_frame and not value.gi_running and value.gi_frame.f_lasti > 0:
                self.add_frame(path, value.gi_frame, depth)
        elif kind in (enumerate, itertools.islice, *_WRAPPERS):
            self._add_items(path, None, enumerate(_wrapped_iterators(value)), depth)
        elif _has_own_state(kind):
            attributes = _attributes(value)
            items = [item for item in attributes.items() if not _is_a_handle(kind, item[0])]
            self._add_items(path, attributes, items, depth)


def _is_a_handle(kind: Any, name: object) -> bool:
    """A library's `task_id` may rise evenly too, but it names something that a jump would not make."""
    return isinstance(name, str) and name.endswith("_id") and not frames.is_users(_file_of(kind))


def _file_of(kind: Any) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or "<built-in>"


def _attributes(value: Any) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(value, "__dict__")  # `vars` could run the user's code
    except (AttributeError, TypeError):
        return {}
    return attributes if type(attributes) is dict else {}


def _wrapped_iterators(wrapper: Any) -> Iterator[Any]:
    for part in gc.get_referents(wrapper):
        for item in part if type(part) is tuple else (part,):
            if hasattr(type(item), "__next__"):
                yield item


def _counter_of(value: Any) -> Counter | None:
    kind = type(value)
    if kind in (list, deque):
        return _Length(value)
    if kind is enumerate:
        return _Index(stack.enumerate_index(value))
    if kind is itertools.islice:
        return _Index(*stack.islice_fields(value))
    if kind is itertools.count:
        return _Count(value) if repr(value)[len("count(") : -1].isdecimal() else None
    if not hasattr(kind, "__next__"):
        return None
    if hasattr(kind, "__length_hint__") and kind.__module__ == "builtins":
        return _Sequence(value)
    feed: Counter | None = _attributes(value).get("preflight_feed")  # a DataLoader's iterator
    return feed


@lru_cache(maxsize=None)
def _may_hold_counters(kind: Any) -> bool:
    is_container = issubclass(kind, dict) or kind in (list, tuple, deque)
    return is_container or hasattr(kind, "__next__") or _has_own_state(kind)


@lru_cache(maxsize=None)
def _has_own_state(kind: Any) -> bool:
    """Say whether a script's progress may lie in such an object. Moving torch's or Python's own would break them."""
    if kind is SimpleNamespace or kind.__module__ == "argparse" or kind.__module__.endswith("optim.lr_scheduler"):
        return True
    names = {base.__name__ for base in kind.__mro__}
    if names & {"type", "module", "Tensor", "ndarray", "Optimizer", "_BaseDataLoaderIter", "Thread", "Queue"}:
        return False
    if kind.__module__.startswith("torch."):
        return bool(names & {"DistributedDataParallel", "OptimizedModule", "DistributedSampler", "DataLoader"})
    if kind.__module__.partition(".")[0] in _DISPLAYS:
        return False
    return kind.__module__ == "__main__" or not frames.is_machinery(_file_of(kind))
