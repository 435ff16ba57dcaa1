"""Runs the user's script unmodified, and starts watching it as soon as it imports torch."""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from . import first_rank
from .own_memory import anonymous_bytes

Send = Callable[[Any], None]


def main(argument: dict[str, Any], send: Send) -> None:
    interpreter = anonymous_bytes()
    send({"pid": os.getpid()})

    def attach(import_bytes: int) -> None:
        version = sys.modules["torch"].__version__
        if version.startswith(("0.", "1.", "2.0.")):
            raise RuntimeError(f"preflight measure needs torch 2.1 or later, and this is {version}")
        from . import no_gpu, pretend, watch

        send({"import_bytes": interpreter + import_bytes, "has_gpu": no_gpu.has_gpu()})
        keep_sockets_in_our_folder()
        pretend.install(send)
        stand_in = None if no_gpu.has_gpu() else no_gpu.install(send)
        watch.install(argument["steps"], stand_in.held if stand_in else {}, send)

    sys.meta_path.insert(0, AfterTorch(attach))
    first_rank.install(send)
    report_new_shm_files(send)
    try:
        run(argument["argv"])
    except Exception as error:
        send({"error": f"{type(error).__name__}: {error}"})
        print_script_traceback(error)
        sys.exit(1)


def run(argv: list[str]) -> None:
    """As `python` would, given these arguments."""
    if argv[0] == "-m":
        sys.argv = argv[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(argv[1], run_name="__main__", alter_sys=True)
    elif argv[0] == "-c":
        sys.argv = ["-c", *argv[2:]]
        sys.path.insert(0, "")
        exec(argv[1], {"__name__": "__main__"})
    else:
        sys.argv = argv
        sys.path.insert(0, os.path.dirname(os.path.realpath(argv[0])))
        run_file(os.path.join(os.getcwd(), argv[0]))


def run_file(path: str) -> None:
    """`runpy` would make `__file__` and `sys.argv[0]` the same, where Python makes only the first absolute."""
    if not os.path.isfile(path) or path.endswith((".pyc", ".pyz", ".zip")):
        runpy.run_path(path, run_name="__main__")
        return
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    script = sys.modules["__main__"] = ModuleType("__main__")
    script.__file__ = path
    exec(code, vars(script))


def keep_sockets_in_our_folder() -> None:
    """A killed worker cannot remove the temporary folder that multiprocessing would make for it."""
    import multiprocessing

    vars(multiprocessing.current_process())["_config"]["tempdir"] = os.environ["PREFLIGHT_CHILD"]


def print_script_traceback(error: Exception) -> None:
    import traceback

    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def report_new_shm_files(send: Send) -> None:
    """A file that is written and closed between two looks at the process would otherwise go unseen."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.mkdir", "os.rename"):
            return
        path = arguments[event == "os.rename"]
        if isinstance(path, (str, os.PathLike)) and (event != "open" or arguments[2] & os.O_CREAT):
            path = os.path.normpath(os.fsdecode(path))
            if path.startswith("/dev/shm/") and not os.path.lexists(path):
                send({"shm_file": path})

    sys.addaudithook(audit)


class AfterTorch:
    """An import hook. Importing torch ourselves would defeat a script that sets variables before it does."""

    def __init__(self, attach: Callable[[int], None]) -> None:
        self._attach = attach
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                before = anonymous_bytes()
                execute(module)
                sys.meta_path.remove(self)
                self._attach(anonymous_bytes() - before)

            loader.exec_module = execute_and_attach
        return spec
