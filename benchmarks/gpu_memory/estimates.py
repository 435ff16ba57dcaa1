"""Our estimate for a config and job keys, with no files; and how errors are summed up."""

import statistics

from preflight.estimate.gpu import estimate_gpu
from preflight.estimate.gpu.overhead import CONTEXT, NCCL
from preflight.job.native import read_settings
from preflight.job.resolve import resolve
from preflight.records.gpu import Gpu
from preflight.records.machine import Machine
from preflight.records.software import Torch
from preflight.records.source import Source
from preflight.records.spec import JobSpec
from preflight.sizing import size_files
from preflight.sizing.model.config import size_config

SOURCE = Source("job file")


def on_gpu(config, keys, card, torch=None, packages=None):
    """Estimate a job on one of the common cards. Without a config, `model.path` names a known model."""
    machine = Machine(
        gpus=(Gpu(memory=card.memory, capability=card.capability),), torch=Torch(version=torch), packages=packages
    )
    spec = JobSpec(read_settings(keys, SOURCE), sources=(SOURCE,))
    sizes = size_files(spec)
    if config:
        sizes = sizes._replace(model=size_config(config, "config.json"))
    return estimate_gpu(resolve(spec, machine, sizes), sizes, machine)


def tensor_bounds(estimate):
    """Return `low` and `high` without what lies outside torch's allocator."""
    beside = [term for term in estimate.terms if term.name in (CONTEXT, NCCL)]
    return estimate.low - sum(term.low for term in beside), estimate.high - sum(term.high for term in beside)


def spread(errors):
    sizes = sorted(map(abs, errors))
    median, p90 = statistics.median(sizes), sizes[int(0.9 * len(sizes))]
    return f"{len(sizes)} runs, median error {median:.1f}%, 90th percentile {p90:.1f}%, worst {sizes[-1]:.1f}%"
