"""The sizes of a job's models, from their configs, the headers of their weights, or their names."""

import os
import re

from preflight.inputs import scalars
from preflight.inputs.deadline import Stalled, within
from preflight.records.model import ModelSize
from preflight.records.settings import Note
from preflight.records.sizes import Sizes
from preflight.records.spec import JobSpec
from preflight.sizing.model.search import Search

DISK_SECONDS = 8.0
ONLINE_SECONDS = 30.0
ROLES = ("reference", "teacher", "reward", "critic", "vae", "text_encoder")


def size_model(spec: JobSpec, online: bool) -> Sizes:
    """Fill `model`, `models`, `checkpoint` and `notes`."""
    checkpoint = spec.value("model.checkpoint")
    env = {**os.environ, **(spec.value("launch.env") or {})}
    search = Search(spec.folders, env, online, is_counted=bool(spec.value("model.params")))

    def look() -> Sizes:
        model = _trained_model(spec, search)
        models = _further_models(spec, search, model)
        return Sizes(model, search.checkpoint(checkpoint) if checkpoint else None, models=models)

    try:
        sizes = within(ONLINE_SECONDS if online else DISK_SECONDS, look)
    except Stalled as error:
        sizes = Sizes()
        name = spec.value("model.path") or checkpoint or "a model"
        search.notes.append(Note(f"{name}: {error}", "check its mount, or set model.params"))
    return sizes._replace(notes=tuple(dict.fromkeys(search.notes)))


def _trained_model(spec: JobSpec, search: Search) -> ModelSize | None:
    """Stated dimensions change the model that a path names. Where the path tells nothing sure, they stand alone."""
    path, setting = spec.value("model.path"), spec.settings.get("model.config")
    if setting is None or not setting.value:
        return search.model(path) if path else None
    said = len(search.notes)
    named = search.model(path, changes=setting.value if setting.origin == "stated" else None) if path else None
    if named and not named.guessed:
        return named
    of_path = search.notes[said:]
    built = search.dimensions(setting.value, is_guess=setting.origin == "guessed")
    if built:
        search.notes = [note for note in search.notes if note not in of_path]
    return built or named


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
        elif re.fullmatch(r"[1-9]\d{0,3}(\.\d+)?[MB]|0\.[1-9]\d*B", name, re.IGNORECASE):
            models[role] = _of_stated_size(scalars.count(name))
        else:
            models[role] = search.model(name, f"models.{role}") or models.get(role)
    return models


def _of_stated_size(parameters: int) -> ModelSize:
    from preflight.sizing.model.typical import typical_model

    return typical_model(parameters)._replace(guessed=False)
