"""How far the real job may differ from a run on the virtual GPU."""

from dataclasses import replace

from preflight.records.measurement import GpuUse
from preflight.runner.events import DeviceState

MOST_LINES = 3


def with_doubt(gpu: GpuUse, device: DeviceState) -> GpuUse:
    """Add the bytes that invented values and guessed sizes leave open, and the weightiest reason for them."""
    gpu = replace(gpu, may_vanish=device.may_vanish, may_grow=device.may_grow, unbounded_at=device.unbounded_at)
    if device.ran_out and device.catches_out_of_memory:
        doubt = f"it seems to catch running out of memory ({device.ran_out_at}), and would then take less"
        return replace(gpu, doubt=doubt, may_vanish=None)
    if lines := ", ".join(device.early_invented_reads[:MOST_LINES]):
        doubt = f"before its first step it went by a value that the virtual GPU made up ({lines})"
        return replace(gpu, doubt=doubt, may_vanish=None)
    if line := device.unbounded_at or device.invented_shape_at:
        return replace(gpu, doubt=f"some of its shapes came from values that the virtual GPU made up ({line})")
    if device.has_guessed_sizes:
        return replace(gpu, doubt="the size of cuDNN's buffers for its recurrent layers is a guess")
    return gpu
