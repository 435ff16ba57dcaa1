"""Finding the pod that trains among a file's Kubernetes objects."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from preflight.inputs.documents import Document
from preflight.job.commands.manifests.fields import at, items, mapping, text

MAX_DEPTH = 12  # a JobSet's pod is 8 levels down


class Pod(NamedTuple):
    """One container, with the pod and the object that hold it."""

    owner: dict[str, Any]  # the Pod, Job or PyTorchJob
    spec: dict[str, Any]  # empty for a TrainJob, whose runtime holds it
    container: dict[str, Any]


def objects_of(document: Document) -> list[dict[str, Any]]:
    """Return every object of a file, also from inside a List."""
    listed = [one for part in document.parts for one in items(part, "items") or [part]]
    return [one for one in listed if isinstance(one, dict)]


def pods_of(objects: list[dict[str, Any]]) -> list[Pod]:
    """Return every container, with the likeliest to train first."""
    pods = [
        Pod(owner, spec, container)
        for owner in objects
        for spec in _specs(owner.get("spec"), MAX_DEPTH)
        for container in spec["containers"]
        if isinstance(container, dict)
    ]
    for owner in objects:
        if trainer := mapping(owner, "spec", "trainer"):
            pods.append(Pod(owner, {}, trainer | {"name": "pytorch", "resources": trainer.get("resourcesPerNode")}))
    return sorted(pods, key=_likeness, reverse=True)


def _specs(data: Any, depth: int) -> Iterator[dict[str, Any]]:
    """By their look, so that CronJob, JobSet and other operators' kinds need no code of their own."""
    if items(data, "containers"):
        yield data
    elif depth and isinstance(data, dict | list):
        for child in data.values() if isinstance(data, dict) else data:
            yield from _specs(child, depth - 1)


def gpu_field(container: dict[str, Any]) -> tuple[str, ...] | None:
    """Return the keys under which a container asks for GPUs."""
    for section in ("limits", "requests"):
        for name in mapping(container, "resources", section):
            if name.endswith("/gpu") or name.startswith("nvidia.com/mig-"):
                return "resources", section, name
    return None


def _likeness(pod: Pod) -> tuple[bool, ...]:
    field = gpu_field(pod.container)
    command = " ".join(map(text, items(pod.container, "command") + items(pod.container, "args")))
    return (
        at(pod.owner, "kind") not in ("Deployment", "DaemonSet"),
        field is not None and text(pod.container, *field) != "0",
        any(word in command for word in ("torchrun", "torch.distributed", "accelerate", "deepspeed")),
        at(pod.container, "name") == "pytorch" or "train" in command,
    )
