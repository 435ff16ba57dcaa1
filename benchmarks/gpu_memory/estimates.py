"""Our estimate for a config and job keys, with no files and no machine; and how errors are summed up."""

import statistics

from preflight.estimate.gpu import estimate_gpu, estimate_step
from preflight.job.native import read_settings
from preflight.job.resolve import resolve
from preflight.records.machine import Machine
from preflight.records.sizes import Sizes
from preflight.records.source import Source
from preflight.records.spec import JobSpec
from preflight.sizing.model.config import size_config


def _inputs(config, keys):
    sizes = Sizes(size_config(config, "config.json"))
    return resolve(
        JobSpec(read_settings(keys, Source("job file")), sources=(Source("job file"),)), Machine(), sizes
    ), sizes


def on_gpu(config, keys):
    return estimate_gpu(*_inputs(config, keys), Machine())


def tensors_alone(config, keys):
    return estimate_step(*_inputs(config, keys))


def spread(errors):
    sizes = sorted(map(abs, errors))
    median, p90 = statistics.median(sizes), sizes[int(0.9 * len(sizes))]
    return f"{len(sizes)} runs, median error {median:.1f}%, 90th percentile {p90:.1f}%, worst {sizes[-1]:.1f}%"
