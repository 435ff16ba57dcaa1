"""Sets the agent up as a Python process starts. Most of it waits until the script imports torch."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from . import deaths, launchers, no_uploads, ranks, ties
from .channel import in_folder, send, settings
from .imports import after_import
from .own_memory import anonymous_bytes

LEAST_TORCH = (2, 1)


def start() -> None:
    """Follow this process: as a launcher, as a rank, or as something that a rank started."""
    settings()
    send({"started": True})
    ranks.join_by_variables()
    atexit.register(ranks.end)
    deaths.install()
    ties.install()
    no_uploads.install()
    _report_new_shm_files()
    launchers.install()
    _attach_to_torch()


def _attach_to_torch() -> None:
    interpreter = anonymous_bytes()
    before = [interpreter]

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import" and arguments[0] == "torch":
            before[0] = anonymous_bytes()

    sys.addaudithook(audit)
    after_import("torch", lambda torch: _attach(torch, interpreter + anonymous_bytes() - before[0]))


def _attach(torch: Any, import_bytes: int) -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < LEAST_TORCH:
        send({"too_old": torch.__version__})
        raise SystemExit(1)
    from . import collectives, gpu, watch

    rank_gpu = gpu.install()
    has_cuda = bool(torch.backends.cuda.is_built())
    send({"import_bytes": import_bytes, "torch_has_cuda": has_cuda, "has_gpu": rank_gpu.stand_in is None})
    _keep_sockets_in_our_folder()
    collectives.install()
    watch.install(rank_gpu)


def _keep_sockets_in_our_folder() -> None:
    """A killed worker cannot remove the temporary folder that multiprocessing would make for it."""
    import multiprocessing

    vars(multiprocessing.current_process())["_config"]["tempdir"] = in_folder("")


def _report_new_shm_files() -> None:
    """A file that is written and closed between two looks at the process would otherwise go unseen."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.mkdir", "os.rename"):
            return
        path = arguments[1] if event == "os.rename" else arguments[0]
        if isinstance(path, (str, os.PathLike)) and (event != "open" or arguments[2] & os.O_CREAT):
            path = os.path.normpath(os.fsdecode(path))
            if path.startswith("/dev/shm/") and not os.path.lexists(path):
                send({"shm_file": path})

    sys.addaudithook(audit)
