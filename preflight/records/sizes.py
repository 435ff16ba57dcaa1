"""All that was learnt about the job's model and data."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from preflight.records.dataset import DatasetSize
from preflight.records.model import ModelSize, WeightsFile
from preflight.records.settings import Note
from preflight.records.trace import Trace


class Sizes(NamedTuple):
    """The sizes of what the job names. None is unknown, or not named."""

    model: ModelSize | None = None  # of `model.path`
    checkpoint: WeightsFile | None = None  # of `model.checkpoint`
    dataset: DatasetSize | None = None  # of `dataset.path`
    trace: Trace | None = None
    notes: tuple[Note, ...] = ()  # missing paths, formats that could not be sized
    # Further models by the role that `models.*` gives them, and those of a diffusion pipeline. A role that is
    # `none` or unset is absent, and one that could not be sized is None.
    models: Mapping[str, ModelSize | None] = MappingProxyType({})
