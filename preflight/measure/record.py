"""Turning a run's tally into a `Measurement`."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from preflight.job.measured import batch_setting, command_digest, digests, given_values
from preflight.measure.agents.ties import SETTING_SUFFIXES
from preflight.measure.hardware import Hardware
from preflight.measure.tally import Tally
from preflight.records.context import Context
from preflight.records.job import Job
from preflight.records.measurement import GpuModel, GpuPeak, Measurement
from preflight.records.request import Request
from preflight.records.spec import JobSpec
from preflight.records.units import MiB

VARYING_SHARE = 0.02  # by which two steps' peaks must differ for their shapes to count as different
MOST_SETTING_BYTES = MiB  # a larger .json file is data

_LOADER_KEYS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers", "start_method")
_NAMED_SUFFIXES = (*SETTING_SUFFIXES, ".sh", ".sbatch", ".slurm")


def measurement_of(tally: Tally, ctx: Context, hardware: Hardware) -> Measurement:
    """Return what has been seen so far, as an unfinished measurement."""
    seen = _seen(tally, ctx.job)
    return Measurement(
        steps=tally.first.steps,
        evaluated="evaluated" in tally.heard,
        saved="saved" in tally.heard,
        seen=seen,
        given=given_values(ctx.job.spec, seen),
        **tally.values(),
        **_gpu_values(tally, seen.get("train.batch_size", ctx.job.train.batch_size), hardware),
    )


def _seen(tally: Tally, job: Job) -> dict[str, Any]:
    """Return the job keys that the run showed, and those that a check with no launch command needs."""
    heard, loader = tally.heard, tally.first.loader
    seen = {
        "launch.nproc": tally.nproc,
        "launch.nnodes": max(heard["world_size"] // tally.nproc, 1) if "world_size" in heard else job.launch.nnodes,
        "launch.launcher": job.launch.launcher,
        "launch.start_method": heard.get("start_method"),
        "launch.backend": heard.get("backend") if "gpu" in heard or heard.get("backend") == "nccl" else None,
        "launch.device": _device(tally, job),
        "train.strategy": heard.get("strategy") if "gpu" in heard else None,
        "train.batch_size": loader.get("batch_size"),
        **{f"loader.{name}": loader.get(name) for name in _LOADER_KEYS},
    }
    return {key: value for key, value in seen.items() if value is not None}


def _device(tally: Tally, job: Job) -> str | None:
    heard = tally.heard
    if "gpu" in heard or "moved_bytes" in heard or heard.get("backend") == "nccl":
        return "cuda"
    had_gpu = heard.get("has_gpu")
    if job.launch.device == "cpu" or (had_gpu and tally.first.steps):
        return "cpu"
    return None if had_gpu else "auto"  # it may have looked for a GPU, and made do without


def _gpu_values(tally: Tally, batch_size: int | None, hardware: Hardware) -> dict[str, Any]:
    ranks = [rank for rank in (tally.first, tally.second) if "gpu" in rank.heard]
    if not ranks:
        return {}
    fullest = max(ranks, key=lambda rank: rank.heard["gpu"]["allocated"])
    gpu, device = fullest.heard["gpu"], fullest.heard.get("device", {})
    # The first step lacks the optimizer's state, and DDP builds its buckets again in the second.
    step_peaks = [report["step_peak"] for report in fullest.gpu_reports[2:]] or [0]
    card = next(iter(hardware.gpus), None)
    values = {
        "gpu_allocated": gpu["allocated"],
        "gpu_reserved": gpu["reserved"],
        "gpu_peaks": tuple(_peak(peak, batch_size) for peak in gpu["peaks"]),
        "cudnn": gpu["cudnn"],
        "virtual": bool(device),
        "card": card and card.name,
        "shapes_vary": device.get("invented_shapes", False) or min(step_peaks) < (1 - VARYING_SHARE) * max(step_peaks),
        "doubt": _doubt(device),
    }
    if device.get("ran_out"):
        values["gpu_ran_out_of"] = usable_bytes(hardware)
    return values


def usable_bytes(hardware: Hardware) -> int:
    """Return what CUDA sees of the smallest card."""
    return min(((gpu.memory or 0) - (gpu.reserved or 0) for gpu in hardware.gpus), default=0)


def _peak(peak: Mapping[str, Any], batch_size: int | None) -> GpuPeak:
    weights: Counter[tuple[str, bool]] = Counter()  # models of one class share a line of the report
    for one in peak["weights"]:
        weights[one["name"], one["trainable"]] += one["bytes"]
    models = tuple(GpuModel(name=name, size=size, is_trained=trained) for (name, trained), size in weights.items())
    sizes = {name: max(peak[name], 0) for name in ("gradients", "optimizer", "activations", "other")}
    return GpuPeak(phase=peak["phase"], line=peak["line"], batch_size=batch_size, models=models, **sizes)


def _doubt(device: Mapping[str, Any]) -> str | None:
    if device.get("ran_out") and device["catches_oom"]:
        return f"it seems to catch running out of memory ({device['ran_out_at']}), and would then take less"
    if lines := device.get("early_invented_reads"):
        return f"before its first step it read a value that the virtual GPU made up ({', '.join(lines[:3])})"
    if line := device.get("invented_shape_at"):
        return f"some of its shapes came from values that the virtual GPU made up ({line})"
    if device.get("invented_shapes"):
        return "the size of cuDNN's buffers for its recurrent layers is a guess"
    return None


def with_ties(measurement: Measurement, tally: Tally, request: Request, spec: JobSpec) -> Measurement:
    """Add all that the measurement is valid for."""
    words = (word.rpartition("=")[2] for word in (*request.configs, *request.command))
    named = [word for word in words if word.endswith(_NAMED_SUFFIXES) and os.path.isfile(word)]
    modules = [path for path in _relative(tally.heard.get("modules", ())) if path not in _relative(named)]
    # What it read elsewhere belongs to a cache or to the system.
    read = [path for path in _relative(tally.heard.get("read", ())) if not os.path.isabs(path) and _is_small(path)]
    return replace(
        measurement,
        command=command_digest(request.command),
        command_but_batch=command_digest(request.command, apart_from=batch_setting(spec)),
        files=digests([*named, *(path for path in read if path not in (*_relative(named), *modules))]),
        modules=digests(modules),
        libraries=tally.heard.get("libraries", {}),
        taken_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )


def _relative(paths: Iterable[str]) -> list[str]:
    """Those under the working directory, so that a file still holds when the project moves."""
    here = os.path.join(os.getcwd(), "")
    return [os.path.abspath(path).removeprefix(here) for path in paths]


def _is_small(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= MOST_SETTING_BYTES
