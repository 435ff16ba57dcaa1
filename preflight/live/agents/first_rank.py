"""Reports whether the script is inside a branch that only rank 0 takes. What it loads there is not every rank's."""

from __future__ import annotations

import os
import re
import sys
import threading
import time
from functools import lru_cache
from types import FrameType
from typing import Any, Callable

POLL_SECONDS = 0.01

_NAMES_THE_FIRST = re.compile(
    r"(?<!lora_)(rank|process_index|procid)['\"]?(, *['\"]?0['\"]?)?[\]()]* *"
    r"((==|!=|<=|>) *['\"]?0|< *1\b|(not )?in [\[({])"
    r"|\b0 *[=!]= *\S*rank|\b(not|if) [\w.]*(?<!lora_)rank(\(\))? *:"
    r"|is_(local_)?(main|master|primary|root|chief|leader)|(main|master)_proc|(process|global|rank)_?(zero|0)|\bmaster\b",
    re.IGNORECASE,
)


def install(send: Callable[[Any], None]) -> None:
    watcher = Watcher(send)
    threading.Thread(target=watcher.poll, daemon=True).start()
    sys.addaudithook(watcher.audit)


class Watcher:
    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send = send
        self._pid, self._main_thread = os.getpid(), threading.get_ident()
        self._lock = threading.Lock()
        self._was_alone = self._is_auditing = False

    def poll(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            self._look()

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """`json.load` and `pickle.load` keep the GIL, so polling would find their branch only once they are done."""
        if event != "open" or self._is_auditing or str(arguments[0]).endswith((".py", ".pyc")):
            return
        if (os.getpid(), threading.get_ident()) == (self._pid, self._main_thread):
            self._is_auditing = True  # a look opens files too
            try:
                self._look()
            finally:
                self._is_auditing = False

    def _look(self) -> None:
        with self._lock:
            if is_alone(sys._current_frames().get(self._main_thread)) != self._was_alone:
                self._was_alone = not self._was_alone
                self._send({"alone": self._was_alone})


def is_alone(frame: FrameType | None) -> bool:
    while frame and not _is_guarded_in(frame.f_code.co_filename, frame.f_lineno):
        frame = frame.f_back
    return frame is not None


@lru_cache(maxsize=4096)
def _is_guarded_in(path: str, line: int | None) -> bool:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return is_guarded([text for _, text in zip(range(line or 0), file)])
    except OSError:
        return False


def is_guarded(lines: list[str]) -> bool:
    """Whether the last line is under a test for the first rank, or after one that returns.

    By indentation: the syntax tree of a large module would take more RAM than a small rank.
    """
    depth, below, has_else = sys.maxsize, "", False
    for line in reversed(lines):
        text, indent = line.strip(), len(line) - len(line.lstrip())
        if not text or text.startswith("#"):
            continue
        is_test = re.search(r"\b(el)?if\b", text) and _NAMES_THE_FIRST.search(text.partition("#")[0])
        if indent < depth or (indent == depth and has_else):
            if is_test:
                return True
            if text.startswith(("def ", "async def ", "class ")):
                return False
            depth, has_else = indent, text.startswith(("else", "elif", ")"))
        elif indent == depth and is_test and "return" in (*text.split(), *below.split()[:1]):
            return True
        below = text
    return False
