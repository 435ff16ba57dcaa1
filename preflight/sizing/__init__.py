"""Learning sizes from headers and samples, without loading a model or a dataset."""

from preflight.records.sizes import Sizes
from preflight.records.spec import JobSpec


def size_files(spec: JobSpec, online: bool = False) -> Sizes:
    sizes = Sizes()
    if spec.value("model.path") or spec.value("model.checkpoint"):
        from preflight.sizing.model import size_model

        sizes = size_model(spec, online)
    if spec.value("dataset.path"):
        from preflight.sizing.dataset import size_dataset

        dataset, notes = size_dataset(spec)
        sizes = sizes._replace(dataset=dataset, notes=sizes.notes + notes)
    return sizes
