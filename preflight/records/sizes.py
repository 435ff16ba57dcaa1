"""All that was learnt about the job's model and data."""

from typing import NamedTuple

from preflight.records.dataset import DatasetSize
from preflight.records.model import ModelSize, WeightsFile
from preflight.records.spec import Note
from preflight.records.trace import Trace


class Sizes(NamedTuple):
    model: ModelSize | None = None  # of `model.path`
    checkpoint: WeightsFile | None = None  # of `model.checkpoint`
    dataset: DatasetSize | None = None  # of `dataset.path`
    trace: Trace | None = None
    notes: tuple[Note, ...] = ()  # missing paths, formats that could not be sized
