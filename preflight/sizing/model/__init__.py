"""The sizes of a job's models, from their configs, the headers of their weights, or their names."""

import os

from preflight.inputs.deadline import Stalled, within
from preflight.records.model import ModelSize
from preflight.records.sizes import Sizes
from preflight.records.spec import JobSpec, Note
from preflight.sizing.model.search import Search

DISK_SECONDS = 8.0
ONLINE_SECONDS = 30.0
ROLES = ("reference", "teacher", "reward", "critic", "vae", "text_encoder")


def size_model(spec: JobSpec, online: bool) -> Sizes:
    """Fill `model`, `models`, `checkpoint` and `notes`."""
    path, checkpoint = spec.value("model.path"), spec.value("model.checkpoint")
    env = {**os.environ, **(spec.value("launch.env") or {})}
    search = Search(spec.folders, env, online, is_counted=bool(spec.value("model.params")))

    def look() -> Sizes:
        model = search.model(path) if path else None
        models = _further_models(spec, search, model)
        return Sizes(model, search.checkpoint(checkpoint) if checkpoint else None, models=models)

    try:
        sizes = within(ONLINE_SECONDS if online else DISK_SECONDS, look)
    except Stalled as error:
        sizes = Sizes()
        search.notes.append(Note(f"{path or checkpoint}: {error}", "check its mount, or set model.params"))
    return sizes._replace(notes=tuple(dict.fromkeys(search.notes)))


def _further_models(spec: JobSpec, search: Search, model: ModelSize | None) -> dict[str, ModelSize | None]:
    models: dict[str, ModelSize | None] = dict(model.companions) if model else {}
    for role in ROLES:
        name = spec.value(f"models.{role}")
        if not name:
            continue
        if name.lower() == "none":
            models.pop(role, None)
        elif name.lower() == "same" or name == spec.value("model.path"):
            models.setdefault(role, model)
        else:
            models[role] = search.model(name) or models.get(role)
    return models
