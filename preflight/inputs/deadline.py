"""Giving up on a call that may never return: a stalled mount, a hung driver."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Stalled(Exception):
    """The call did not return in time. It is left behind in a daemon thread."""


class Task(Generic[T]):
    """Starts `call` at once, in the background."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._value: T
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), daemon=True)
        self._thread.start()

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._value = call()
        except BaseException as error:
            self._error = error

    def result(self, seconds: float) -> T:
        self._thread.join(seconds)
        if self._thread.is_alive():
            raise Stalled(f"no answer in {seconds:g} s")
        if self._error:
            raise self._error
        return self._value


def within(seconds: float, call: Callable[[], T]) -> T:
    return Task(call).result(seconds)
