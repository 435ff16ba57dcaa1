"""A model's size, from its config and the headers of its weights."""

import os

from preflight.inputs.deadline import Stalled, within
from preflight.records.sizes import Sizes
from preflight.records.spec import JobSpec, Note
from preflight.sizing.model.search import Search

DISK_SECONDS = 8.0
ONLINE_SECONDS = 30.0


def size_model(spec: JobSpec, online: bool) -> Sizes:
    """Fills `model`, `checkpoint` and `notes`."""
    path, checkpoint = spec.value("model.path"), spec.value("model.checkpoint")
    env = {**os.environ, **(spec.value("launch.env") or {})}
    search = Search(spec.folders, env, online, is_counted=bool(spec.value("model.params")))

    def look() -> Sizes:
        model = search.model(path) if path else None
        return Sizes(model, search.checkpoint(checkpoint) if checkpoint else None)

    try:
        sizes = within(ONLINE_SECONDS if online else DISK_SECONDS, look)
    except Stalled as error:
        sizes = Sizes()
        search.notes.append(Note(f"{path or checkpoint}: {error}", "check its mount, or set model.params"))
    return sizes._replace(notes=tuple(dict.fromkeys(search.notes)))
