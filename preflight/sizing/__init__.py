"""Learning sizes from headers and samples, without loading a model or a dataset."""

from preflight.records.sizes import Sizes
from preflight.records.spec import JobSpec


def size_files(spec: JobSpec, online: bool = False) -> Sizes:
    """Size the models and the dataset that a job names. Only `online` uses the network."""
    sizes = Sizes()
    if any(key.startswith(("model.path", "model.checkpoint", "model.config", "models.")) for key in spec.settings):
        from preflight.sizing.model import size_model

        sizes = size_model(spec, online)
    if spec.value("dataset.path"):
        from preflight.sizing.dataset import size_dataset

        dataset, notes = size_dataset(spec)
        sizes = sizes._replace(dataset=dataset, notes=sizes.notes + notes)
    return sizes
