"""What Kubeflow's operator gives the pods of a PyTorchJob or a TrainJob."""

from dataclasses import replace
from typing import Any

from preflight.job.commands.launchers.builder import OptionBuilder
from preflight.job.commands.launchers.options import Option, whole_number
from preflight.job.commands.manifests.fields import mapping, option
from preflight.job.scope import Scope
from preflight.records.spec import JobSpec

_RANK_FIELDS = (("nprocPerNode",), ("elasticPolicy", "nProcPerNode"), ("trainer", "numProcPerNode"))
_SET_AT_RUN_TIME = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "RANK",
    "WORLD_SIZE",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
    "PET_NODE_RANK",
)


def _ranks(owner: dict[str, Any]) -> Option | None:
    return next(filter(None, (option(owner, "spec", *path) for path in _RANK_FIELDS)), None)


def _nodes(owner: dict[str, Any]) -> Option | None:
    if owner.get("kind") == "TrainJob":
        return option(owner, "spec", "trainer", "numNodes") or Option("1", "spec.trainer.numNodes")
    counts = [
        option(role, "replicas") or Option("1", "") for role in mapping(owner, "spec", "pytorchReplicaSpecs").values()
    ]
    unknown = next((count.value for count in counts if whole_number(count) is None), None)
    return Option(unknown or str(sum(whole_number(count) or 0 for count in counts)), "replicas") if counts else None


def variables(owner: dict[str, Any]) -> dict[str, str]:
    """Return the variables that the operator sets in each pod."""
    if not (nodes := _nodes(owner)):
        return {}
    ranks = _ranks(owner)
    known = {"PET_NNODES": nodes.value, "PET_NPROC_PER_NODE": ranks.value if ranks else "auto"}
    return {name: f"${name}" for name in _SET_AT_RUN_TIME} | known


def with_replicas(spec: JobSpec, owner: dict[str, Any], scope: Scope) -> JobSpec:
    """Add the manifest's own fields, where the command takes its numbers from them or has none."""
    if not (nodes := _nodes(owner)):
        return spec
    builder = OptionBuilder("PyTorchJob", scope)

    def is_open(key: str, variable: str) -> bool:
        if key not in spec.settings:
            return not any(note.key == key for note in spec.notes)
        return spec.settings[key].source.name == variable and variable not in scope.exported

    if is_open("launch.nnodes", "PET_NNODES"):
        builder.read("launch.nnodes", nodes)
        builder.spellings["launch.nnodes"] = lambda count, job: f"# let {nodes.name} come to {count}"
    if is_open("launch.nproc", "PET_NPROC_PER_NODE"):
        builder.read("launch.nproc", _ranks(owner), lambda written: "auto" if written == "cpu" else written)
        if spec.value("launch.launcher") in (None, "none") and (ranks := builder.settings.get("launch.nproc")):
            builder.settings["launch.nproc"] = ranks._replace(origin="guessed")  # only a launcher acts on it
        if spec.value("launch.launcher") != "none":
            field = "numProcPerNode" if owner.get("kind") == "TrainJob" else "nprocPerNode"
            builder.spellings["launch.nproc"] = lambda count, job: f'{field}: "{count}"'
    settings, spellings = {**spec.settings, **builder.settings}, {**spec.spellings, **builder.spellings}
    return replace(spec, settings=settings, spellings=spellings, notes=(*spec.notes, *builder.notes))
