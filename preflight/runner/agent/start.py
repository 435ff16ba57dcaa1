"""Sets the agent up as a Python process starts. Most of it waits until the script imports torch."""

from __future__ import annotations

import atexit
from typing import Any

from ..events import ProcessStarted, TorchImported, TorchTooOld
from . import audit, frames, launchers, ranks
from .channel import in_folder, send, settings
from .imports import after_import
from .memory import anonymous_bytes
from .observers import errors, inputs
from .rehearsal import files
from .substitutes import network

LEAST_TORCH = (2, 1)
LEAST_VIRTUAL_TORCH = (2, 4)  # earlier ones call cuDNN 8, and cannot save a tensor as a hole


def start() -> None:
    """Follow this process: as a launcher, as a rank, or as something that a rank started."""
    settings()
    send(ProcessStarted())
    ranks.join_by_variables()
    atexit.register(ranks.end)
    errors.install()
    inputs.install()
    if settings().rehearses:
        files.install()
    network.install()
    launchers.install()
    _attach_to_torch()


def _attach_to_torch() -> None:
    interpreter = anonymous_bytes()
    before = [interpreter]

    def on_import(name: str, *others: object) -> None:
        if name == "torch":
            before[0] = anonymous_bytes()

    audit.listen(on_import, "import")
    after_import("torch", lambda torch: _attach(torch, interpreter + anonymous_bytes() - before[0]))


def _refuse_old(torch: Any) -> None:
    is_virtual = settings().gpu == "virtual" and int((torch.version.cuda or "0").split(".")[0]) >= 12
    least = LEAST_VIRTUAL_TORCH if is_virtual else LEAST_TORCH
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < least:
        send(TorchTooOld(torch.__version__, "{}.{}".format(*least), is_virtual))
        raise SystemExit(1)


def _attach(torch: Any, import_bytes: int) -> None:
    _refuse_old(torch)
    frames.learn_torch(torch)
    from . import first_steps, hooks
    from .observers import gradients, loaders, steps
    from .observers.gpu import peak
    from .observers.work import loading, step
    from .rehearsal import director
    from .substitutes import collectives, cpu, device

    hooks.install()
    first_steps.install()
    hooks.save_starts.connect(inputs.note_written)
    has_cuda = bool(torch.backends.cuda.is_built())
    is_virtual = settings().gpu == "virtual" and device.is_present()
    has_gpu = is_virtual or (settings().gpu == "real" and has_cuda)
    send(TorchImported(import_bytes, has_cuda, has_gpu))
    if is_virtual:
        device.install()
    if has_gpu:
        peak.install()
    moved = None if has_gpu else cpu.install().held
    _keep_sockets_in_our_folder()
    collectives.install()
    loaders.install()
    gradients.install()
    steps.install(moved, device.report if is_virtual else None)
    if has_gpu:
        loading.install()
        step.install(first_steps.count, is_virtual)
    director.install()


def _keep_sockets_in_our_folder() -> None:
    """A killed worker cannot remove the temporary folder that multiprocessing would make for it."""
    import multiprocessing

    vars(multiprocessing.current_process())["_config"]["tempdir"] = in_folder("")
