"""Learning sizes from headers and samples, without loading a model or a dataset."""

from preflight.records.reading import Reading
from preflight.records.sizes import Sizes


def size_files(reading: Reading, online: bool = False) -> Sizes:
    sizes = Sizes()
    if reading.value("model.path") or reading.value("model.checkpoint"):
        from preflight.sizing.model import size_model

        sizes = size_model(reading, online)
    if reading.value("dataset.path"):
        from preflight.sizing.dataset import size_dataset

        dataset, notes = size_dataset(reading)
        sizes = sizes._replace(dataset=dataset, notes=sizes.notes + notes)
    return sizes
