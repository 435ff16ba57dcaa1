"""The virtual GPU: a preloaded library (native/) under the user's own CUDA torch.

This is the side of the process that starts the run. docs/virtual-gpu.md says how the parts work together.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from preflight.records.cards import Card, find_card
from preflight.records.gpu import Gpu
from preflight.records.units import MiB

_HERE = os.path.dirname(os.path.abspath(__file__))
LIBRARY = os.path.join(_HERE, "libvirtual_gpu.so")

CONTEXT_BYTES = 768 * MiB  # measured on an H100 after a training step

# The names under which programs open the driver and NVML. Triton links its launchers with -lcuda.
_ALIASES = ("libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")

# What a card is given if neither the machine nor the table of cards describes it.
_USUAL_CARD = "A100-80GB"

_FAULTS = {
    "unanswered": "the virtual GPU does not answer {}",
    "private": "{} starts CUDA on its own, which the virtual GPU does not support",
    "crash": "the process crashed in {} while it ran on the virtual GPU",
}


def why_unavailable() -> str | None:
    """Say what the virtual GPU lacks here, with the cure. None if it can be used."""
    if sys.platform != "linux":
        return "the virtual GPU needs Linux"
    if not os.path.isfile(LIBRARY):
        return "preflight was installed without a C compiler, so it has no virtual GPU; install gcc and reinstall it"
    return None


def gpus_of(card: Card, count: int) -> tuple[Gpu, ...]:
    """Describe `count` idle cards of this model."""
    reserved = card.memory - card.usable
    gpu = Gpu(name=card.title, memory=card.memory, free=card.usable, reserved=reserved, capability=card.capability)
    return (gpu,) * count


def environment(
    gpus: Sequence[Gpu],
    folder: str,
    cpus: int | None = None,
    overhead: int = CONTEXT_BYTES,
    base: Mapping[str, str] = os.environ,
) -> dict[str, str]:
    """Return the variables, to be laid over `base`, under which a process sees these cards and no real one.

    `folder` is a temporary one that outlasts the run. `overhead` is the part of each card that torch cannot allocate.
    """
    libraries = os.path.join(folder, "driver")
    os.makedirs(libraries, exist_ok=True)
    for name in _ALIASES:
        with suppress(FileExistsError):
            os.symlink(LIBRARY, os.path.join(libraries, name))
    variables = {
        # By its link, because the loader splits this variable at spaces, which the install's path may hold.
        "LD_PRELOAD": _prepend(os.path.join(libraries, _ALIASES[0]), base.get("LD_PRELOAD")),
        "LD_LIBRARY_PATH": _prepend(libraries, base.get("LD_LIBRARY_PATH")),
        "TRITON_LIBCUDA_PATH": libraries,
        "PREFLIGHT_GPUS": "".join(_describe(gpu, overhead) for gpu in gpus),
        "PREFLIGHT_FAULTS": os.path.join(folder, "faults"),
        **_compiler_variables(folder),
    }
    if cpus:
        variables["PREFLIGHT_CPUS"] = str(cpus)
    return variables


def faults(folder: str) -> tuple[str, ...]:
    """Name what went wrong inside the virtual GPU. If a run died and there is one, the script is not to blame."""
    try:
        with open(os.path.join(folder, "faults"), encoding="utf-8", errors="replace") as file:
            lines = file.read().splitlines()
    except FileNotFoundError:
        return ()
    records = (line.partition(" ") for line in dict.fromkeys(lines))
    return tuple(_FAULTS[kind].format(subject) for kind, _, subject in records if kind in _FAULTS)


def _prepend(path: str, paths: str | None) -> str:
    return f"{path}:{paths}" if paths else path


def _compiler_variables(folder: str) -> dict[str, str]:
    """Every timing is false, so what autotuning finds must never reach the user's caches."""
    remote_caches = ("AUTOTUNE", "BUNDLED_AUTOTUNE", "FX_GRAPH", "AUTOGRAD")
    return {
        "TRITON_CACHE_DIR": os.path.join(folder, "triton"),
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(folder, "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": folder,
        "CUDA_CACHE_DISABLE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # or it starts a worker for each of the target's CPUs
        **{f"TORCHINDUCTOR_{cache}_REMOTE_CACHE": "0" for cache in remote_caches},
    }


def _describe(gpu: Gpu, overhead: int) -> str:
    """One card as native/cards.c reads it."""
    card = find_card(gpu.name or "") or find_card(_USUAL_CARD)
    assert card
    total = card.usable
    if gpu.memory and gpu.memory != card.memory:
        total = gpu.memory - (gpu.reserved or 0)
    held_by_others = 0 if gpu.free is None else max(total - gpu.free, 0)
    name = (gpu.name or card.title).replace(";", ",").encode("ascii", "replace").decode()[:95]
    memory = f"{total},{overhead + held_by_others},{held_by_others}"
    return f"{memory},{gpu.capability or card.capability},{card.multiprocessors},{name};"
