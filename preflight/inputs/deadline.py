"""Giving up on a call that may never return: a stalled mount, a hung driver."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Stalled(Exception):
    """The call did not return in time. It is left behind in a daemon thread."""


class Task(Generic[T]):
    """A call that runs in the background from the moment that it is made."""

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
        """Wait for the call, and return its value or raise its error. Raises Stalled when the time is up."""
        self._thread.join(seconds)
        if self._thread.is_alive():
            raise Stalled(f"no answer in {seconds:g} s")
        if self._error:
            raise self._error
        return self._value


def within(seconds: float, call: Callable[[], T]) -> T:
    """Return what `call` returns, or raise Stalled after so many seconds."""
    return Task(call).result(seconds)
