"""The GPU that a rank gets: the virtual one, a real one, or the CPU in its place."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..virtual.agent import device, peak
from . import no_gpu
from .channel import send, settings


class RankGpu(NamedTuple):
    """What stands behind `cuda` in this process."""

    is_virtual: bool = False
    stand_in: no_gpu.StandIn | None = None

    def report(self) -> dict[str, Any]:
        """Return torch's peaks and the virtual GPU's notes, once the script has used the GPU."""
        peaks = None if self.stand_in else peak.report()
        if not peaks:
            return {}
        return {"gpu": peaks, "device": device.report()} if self.is_virtual else {"gpu": peaks}


def install() -> RankGpu:
    """Set up what this run and this build of torch allow."""
    if settings().gpu == "virtual" and device.is_present():
        device.install()
        peak.install()
        return RankGpu(is_virtual=True)
    if settings().gpu == "real" and torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        peak.install()
        return RankGpu()
    return RankGpu(stand_in=no_gpu.install(send))
