"""Finding the largest batch that fits, and the command that would show it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from preflight.estimate.measured.gpu import CLOSE
from preflight.measurements.settings import batch_setting, find_flag
from preflight.records.context import Context
from preflight.records.measurement import Measurement
from preflight.records.observations import GpuPeak
from preflight.records.spec import JobSpec

KEY = "train.batch_size"
NEAR = 1.15


def smaller_batch(ctx: Context) -> int | None:
    """Return the largest batch that should fit with room to spare, if the job's own does not."""
    batch, tightest = ctx.job.train.batch_size, ctx.capacity("gpu")
    if not batch or not tightest or not ctx.estimates.gpu or tightest.status(ctx.estimates.gpu) == "pass":
        return None
    room = tightest.free * (1 - CLOSE)
    is_open = ctx.estimates.gpu.high is None  # it would stay so at any batch
    if is_open and ctx.estimates.gpu.expected <= room:
        return None
    shapes_vary = bool(ctx.measurement and (ctx.measurement.gpu.shapes_vary or ctx.measurement.gpu.may_grow))

    def is_too_large(size: int) -> bool:
        estimate = ctx.sketch({KEY: size}, "gpu").estimates.gpu
        if estimate is None or estimate.expected > room:
            return True
        return shapes_vary and not is_open and tightest.status(estimate) != "pass"  # no run would narrow that range

    if size := bisect_left(range(1, batch), True, key=is_too_large):
        return _rounded_down(size)
    # Some of the tensors that were not taken for activations may still shrink with the batch.
    fixed = sum(term.expected for term in ctx.estimates.gpu.terms if term.kind not in ("activations", "mixed"))
    return 1 if batch > 1 and fixed < room else None


def _rounded_down(size: int) -> int:
    """Keep two digits. A batch at the very edge would be just too large by its own run's figures, and need another."""
    unit: int = 10 ** max(len(str(size)) - 2, 0)
    return size // unit * unit


def is_confirmed(size: int, measurement: Measurement) -> bool:
    """Say whether a run was made with this batch, or with one so little smaller that another is not worth its time."""
    return any(int(tried) <= size <= int(tried) * NEAR for tried in measurement.gpu.batch_flags)


def with_run(peaks: Sequence[GpuPeak], added: Sequence[GpuPeak]) -> tuple[GpuPeak, ...]:
    """Add the peaks of a run at a smaller batch. Two runs show how much really grows with the batch."""
    own = {peak.phase: peak for peak in peaks if peak.batch_size == peaks[0].batch_size}
    per_sample = {
        peak.phase: (own[peak.phase].allocated - peak.allocated) / (_batch(own[peak.phase]) - _batch(peak))
        for peak in added
        if peak.phase in own
    }

    def split_again(peak: GpuPeak) -> GpuPeak:
        nameless = peak.activations + peak.other
        growing = round(per_sample.get(peak.phase, 0) * _batch(peak))
        activations = min(max(growing, peak.activations), nameless)
        return peak._replace(activations=activations, other=nameless - activations)

    return tuple(map(split_again, (*peaks, *added)))


def _batch(peak: GpuPeak) -> int:
    return peak.batch_size or 1


class OtherBatch(NamedTuple):
    """A launch command with another batch size."""

    command: tuple[str, ...]
    flag: str  # the words that set it


def with_batch(command: Sequence[str], spec: JobSpec, own_size: int, other_size: int) -> OtherBatch | None:
    """Change the command's batch to another size. None if no flag of it is known to set that."""
    setting = batch_setting(spec)
    if setting is None or setting.value % own_size:
        return None
    value, flag = setting.value // own_size * other_size, setting.source.name
    if place := find_flag(command, setting):
        name = command[place.start].partition("=")[0]
        words = (f"{name}={value}",) if len(place) == 1 else (name, str(value))
        return OtherBatch((*command[: place.start], *words, *command[place.stop :]), " ".join(words))
    if spec.script and f"--{flag}" in spec.script.flags:
        flag = f"--{flag}"
    if setting.source.kind == "script" and flag.startswith("--"):  # the script's default for one of its flags
        return OtherBatch((*command, flag, str(value)), f"{flag} {value}")
    return None
