"""Turning the statistics of a run into a `Measurement`."""

from typing import Any

from preflight.measure.doubt import with_doubt
from preflight.measure.rehearsal import scans_of
from preflight.measure.timing import time_use
from preflight.measurements.settings import given_settings
from preflight.records.job import Job
from preflight.records.measurement import Fingerprint, GpuUse, Measurement, RunOutcome
from preflight.records.observations import BadIndex, Gradients
from preflight.runner import events
from preflight.runner.spec import Hardware
from preflight.runner.stats import RunStats

VARYING_SHARE = 0.02  # by which two steps' peaks must differ for their shapes to count as different

_LOADER_KEYS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers", "start_method")


def measurement_of(stats: RunStats, job: Job, hardware: Hardware) -> Measurement:
    """Return what has been seen so far, as an unfinished measurement."""
    observed = _observed_settings(stats, job)
    gpu = _gpu_use(stats, observed.get("train.batch_size", job.train.batch_size), hardware)
    card = hardware.gpus[0].name if gpu.allocated and hardware.gpus else None
    return Measurement(
        outcome=RunOutcome(
            steps=stats.first.steps,
            evaluated=stats.has(events.Evaluated),
            saved=stats.has(events.Saved),
            stood_in_for=tuple(dict.fromkeys(event.what for event in stats.all(events.StoodIn))),
        ),
        host=stats.host_use(),
        gpu=gpu,
        time=time_use(stats.first),
        gradients=stats.first.last(Gradients),
        bad_index=_bad_index(stats),
        observed_settings=observed,
        fingerprint=Fingerprint(given_settings=given_settings(job.given, observed), card=card),
    )


def _observed_settings(stats: RunStats, job: Job) -> dict[str, Any]:
    """Return the job keys that the run showed, and those that a check with no launch command needs."""
    observed: dict[str, Any] = {
        "launch.nproc": stats.nproc,
        "launch.nnodes": job.launch.nnodes,
        "launch.launcher": job.launch.launcher,
        "launch.device": _device(stats, job),
    }
    used_gpu = stats.has(events.GpuPeaks)
    if launched := stats.last(events.RanksLaunched):
        observed["launch.start_method"] = launched.start_method
    if group := stats.last(events.GroupCreated):
        observed["launch.nnodes"] = max(group.world_size // stats.nproc, 1)
        if used_gpu or group.backend == "nccl":
            observed["launch.backend"] = group.backend
    if used_gpu and (strategy := stats.last(events.StrategySeen)):
        observed["train.strategy"] = strategy.name
    if loader := stats.first.loader:
        observed["train.batch_size"] = loader.batch_size
        observed |= {f"loader.{name}": getattr(loader, name) for name in _LOADER_KEYS}
    return {key: value for key, value in observed.items() if value is not None}


def _device(stats: RunStats, job: Job) -> str | None:
    group = stats.last(events.GroupCreated)
    if stats.has(events.GpuPeaks) or stats.has(events.TensorsMoved) or (group and group.backend == "nccl"):
        return "cuda"
    if job.launch.device == "cpu" or (stats.has_gpu and stats.first.steps):
        return "cpu"
    return None if stats.has_gpu else "auto"  # it may have looked for a GPU, and made do without


def _gpu_use(stats: RunStats, batch_size: int | None, hardware: Hardware) -> GpuUse:
    reports = [(peaks, rank) for rank in (stats.first, stats.second) if (peaks := rank.last(events.GpuPeaks))]
    if not reports:
        return GpuUse()
    peaks, rank = max(reports, key=lambda report: report[0].highest.allocated)
    device = rank.last(events.DeviceState) or events.DeviceState()
    step_peaks = rank.step_peaks or [0]
    steps_differ = min(step_peaks) < (1 - VARYING_SHARE) * max(step_peaks)
    if any(scan.feeds_steps and scan.sizes_vary and scan.is_whole for scan in scans_of(stats)):
        steps_differ = False  # the largest has been run
    gpu = GpuUse(
        allocated=peaks.highest.allocated,
        reserved=peaks.reserved,
        peaks=tuple(peak._replace(batch_size=batch_size) for peak in peaks.peaks),
        ran_out_of=hardware.usable_bytes if device.ran_out else 0,
        first_card_bytes=_first_card_bytes(stats),
        virtual=rank.has(events.DeviceState),
        cudnn=peaks.cudnn,
        shapes_vary=steps_differ,
    )
    return with_doubt(gpu, device)


def _bad_index(stats: RunStats) -> BadIndex | None:
    for rank in (stats.first, stats.second):
        if (device := rank.last(events.DeviceState)) and device.bad_index:
            return device.bad_index
    return None


def _first_card_bytes(stats: RunStats) -> int:
    first, second = (rank.last(events.FirstCardHeld) for rank in (stats.first, stats.second))
    return second.reserved if first and second and first.reserved and first.card == second.card else 0
