"""Kubernetes: a Pod, a Job, a PyTorchJob, or anything else that holds a pod."""

import math
import os
import re
from dataclasses import replace
from typing import Any

from preflight.inputs.documents import Document
from preflight.inputs.scalars import LARGEST
from preflight.job.commands.launchers.builder import OptionBuilder
from preflight.job.commands.launchers.docker import DEFAULT_SHM, container_scope, note_no_gpu
from preflight.job.commands.launchers.gpu_types import card_among
from preflight.job.commands.launchers.options import whole_number
from preflight.job.commands.manifests import kubeflow
from preflight.job.commands.manifests.container import read_container, with_a_rank_per_gpu
from preflight.job.commands.manifests.fields import at, items, mapping, option, text
from preflight.job.commands.manifests.pods import Pod, gpu_field, objects_of, pods_of
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.settings import Note
from preflight.records.spec import JobSpec
from preflight.records.units import MiB, flag_size
from preflight.runtimes import SHM_LINES

SUGGESTED_SHM_GIB = 8
DEADLINE = "activeDeadlineSeconds"
MAX_EXPANDED = MiB  # characters that `$(NAME)` may add to a container's variables and command

_UNITS: dict[str, float] = {"m": 1e-3, "": 1}
_UNITS |= {letter: 1000**power for power, letter in enumerate("kMGTPE", start=1)}
_UNITS |= {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", start=1)}

ConfigMaps = dict[str, dict[str, Any]]


def read_kubernetes(document: Document, outside: Scope) -> JobSpec:
    """Return the job of the pod that is likeliest to train."""
    objects = objects_of(document)
    if not (pods := pods_of(objects)):
        kinds = ", ".join(dict.fromkeys(text(one, "kind")[:30] or "?" for one in objects[:5]))
        raise InputError(f"{document.path}: this is not a training config: it holds no pod, only {kinds}")
    pod = pods[0]
    maps = {text(one, "metadata", "name"): mapping(one, "data") for one in objects if one.get("kind") == "ConfigMap"}
    scope = container_scope(outside)._replace(file=document.path, folders=("", os.path.dirname(document.path)))
    scope = _with_files(scope.inheriting(kubeflow.variables(pod.owner)), pod, maps)
    references = _References(scope, document.path)
    scope = scope.exporting(references.variables(pod.container, maps))
    if folder := text(pod.container, "workingDir"):
        scope = scope.entering(folder)
    words = [references.expand(text(word)) for name in ("command", "args") for word in items(pod.container, name)]
    spec = read_container(words, scope, _read_request(pod, scope), "- {{name: {name}, value: {value}}}")
    if others := len({id(other.owner) for other in pods}) - 1:
        name = f"{text(pod.owner, 'kind')} {text(pod.owner, 'metadata', 'name')}"
        spec = replace(spec, notes=(*spec.notes, Note(scope.located(f"of {others + 1} workloads, {name} was read"))))
    return _with_shm_note(with_a_rank_per_gpu(kubeflow.with_replicas(spec, pod.owner, scope)), scope)


def _with_shm_note(spec: JobSpec, scope: Scope) -> JobSpec:
    """Loader workers pass their batches through /dev/shm, which in a pod without a volume for it is tiny."""
    shm, workers = spec.settings.get("resources.shm"), spec.value("loader.num_workers")
    if not shm or shm.source.kind != "default" or not workers:
        return spec
    text = scope.located("the pod has no volume at /dev/shm, so its loader's workers share 64 MiB")
    fix = "mount one in memory:\n" + SHM_LINES["kubernetes"].format(size=SUGGESTED_SHM_GIB)
    return replace(spec, notes=(*spec.notes, Note(text, fix, "resources.shm")))


def quantity(written: str) -> float:
    """Read a quantity. `Gi` is binary and `G` is decimal; `m` is a thousandth."""
    found = re.fullmatch(r"\+?(\d{1,19}\.?\d{0,19}|\.\d{1,19})([eE][+-]?\d{1,2}|[A-Za-z]{0,2})", written, re.ASCII)
    if not found or not (found[2] in _UNITS or found[2][-1].isdigit()):
        raise ValueError("a Kubernetes quantity, such as 64Gi, 500M or 2")
    return min(LARGEST, float(found[1]) * _UNITS[found[2]] if found[2] in _UNITS else float(found[0]))


def _bytes(written: str) -> int:
    if written.endswith("m") and quantity(written) < MiB:
        raise ValueError("Mi: a small m means thousandths of a byte")
    return math.ceil(quantity(written))


def _read_request(pod: Pod, scope: Scope) -> JobSpec:
    builder, container = OptionBuilder("Kubernetes", scope), pod.container
    limit = option(container, "resources", "limits", "memory") or option(pod.spec, "resources", "limits", "memory")
    builder.read("resources.memory", limit, _bytes)
    if not limit and (asked := option(container, "resources", "requests", "memory")):
        builder.notes.append(
            Note(scope.located(f"{asked.name} is no cap, and there is no limit: the node's RAM counts"))
        )
    cpus = option(container, "resources", "limits", "cpu") or option(container, "resources", "requests", "cpu")
    builder.read("resources.cpus", cpus, lambda written: round(quantity(written), 3))
    field = gpu_field(container)
    if not field or text(container, *field) == "0":
        if pod.spec and not items(container, "resources", "claims"):
            note_no_gpu(builder, "resources: {limits: {nvidia.com/gpu: 1}}")
    else:
        builder.read("resources.gpus", option(container, *field))
    if card := card_among(_gpu_labels(pod)):
        builder.state("resources.gpu", card, "the node selector")
    _read_shm(pod, builder)
    _read_deadline(pod, builder)
    builder.spellings |= {
        "resources.memory": lambda size, job: f"resources: {{limits: {{memory: {flag_size(size)}i}}}}",
        "resources.cpus": lambda count, job: f"resources: {{limits: {{cpu: {count:g}}}}}",
        "resources.gpus": lambda count, job: (
            f"resources: {{limits: {{{field[2] if field else 'nvidia.com/gpu'}: {count}}}}}"
        ),
    }
    return builder.spec(scheduler="kubernetes")


def _gpu_labels(pod: Pod) -> list[str]:
    """Return the values that the pod demands of a node's labels about GPUs."""
    labels = {name: text(value) for name, value in mapping(pod.spec, "nodeSelector").items()}
    required = at(pod.spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    if len(terms := items(required, "nodeSelectorTerms")) == 1:  # of several, any one will do
        for demand in items(terms[0], "matchExpressions"):
            if text(demand, "operator") == "In" and len(values := items(demand, "values")) == 1:
                labels[text(demand, "key")] = text(values[0])
    return [value for name, value in labels.items() if re.search("gpu|accelerator", name, re.IGNORECASE)]


def _read_deadline(pod: Pod, builder: OptionBuilder) -> None:
    """The pod may have one, and so may the Job, the CronJob's job or Kubeflow's run around it."""
    holders = (("spec",), ("spec", "jobTemplate", "spec"), ("spec", "runPolicy"))
    found = [option(pod.owner, *path, DEADLINE) for path in holders] + [option(pod.spec, DEADLINE)]
    earliest = min(filter(None, found), key=lambda deadline: whole_number(deadline) or LARGEST, default=None)
    builder.read("resources.time", earliest)
    builder.spellings["resources.time"] = lambda seconds, job: f"{DEADLINE}: {seconds}"


def _read_shm(pod: Pod, builder: OptionBuilder) -> None:
    """A volume in memory may grow to the memory limit, unless it has a smaller limit of its own."""
    volume = next(
        (volume for mount, volume in _mounts(pod) if text(mount, "mountPath").rstrip("/") == "/dev/shm"), None
    )
    if volume is None:
        if pod.spec and pod.spec.get("hostIPC") is not True:
            builder.assume("resources.shm", DEFAULT_SHM)
    elif at(volume, "emptyDir", "medium") == "Memory":
        own = option(volume, "emptyDir", "sizeLimit")
        builder.read("resources.shm", own, _bytes)
        if not own and (memory := builder.settings.get("resources.memory")):
            builder.settings["resources.shm"] = memory._replace(origin="framework")
        builder.spellings["resources.shm"] = lambda size, job: (
            f"emptyDir: {{medium: Memory, sizeLimit: {flag_size(size)}i}}"
        )


def _mounts(pod: Pod) -> list[tuple[Any, Any]]:
    volumes = {text(volume, "name"): volume for volume in items(pod.spec, "volumes")}
    return [(mount, volumes.get(text(mount, "name"), {})) for mount in items(pod.container, "volumeMounts")]


def _with_files(scope: Scope, pod: Pod, maps: ConfigMaps) -> Scope:
    """The files that ConfigMaps of the same manifest become."""
    mounted = {}
    for mount, volume in _mounts(pod)[:100]:
        data = maps.get(text(volume, "configMap", "name"), {})
        chosen = {text(item, "path"): text(item, "key") for item in items(volume, "configMap", "items")}
        folder, only = text(mount, "mountPath"), text(mount, "subPath")
        for name, key in (chosen or {key: key for key in data}).items():
            if key in data and only in ("", name):
                mounted[os.path.normpath(folder if only else os.path.join(folder, name))] = text(data, key)
    return scope._replace(mounted=mounted)


class _References:
    """`$(NAME)`, which Kubernetes fills in from the variables before it. One that it cannot fill stays as it is."""

    def __init__(self, scope: Scope, path: str) -> None:
        self._known = dict(scope.inherited)
        self._path = path
        self._added = 0

    def variables(self, container: dict[str, Any], maps: ConfigMaps) -> dict[str, str]:
        own: dict[str, str] = {}
        for source in items(container, "envFrom")[:100]:
            data = maps.get(text(source, "configMapRef", "name"), {})
            own |= {text(source, "prefix") + name: text(data, name) for name in data}
        self._known |= own
        for entry in items(container, "env"):
            name, reference = text(entry, "name"), at(entry, "valueFrom", "configMapKeyRef")
            if at(entry, "valueFrom"):
                value = text(maps.get(text(reference, "name")), text(reference, "key")) or f"${name}"
            else:
                value = self.expand(text(entry, "value"))
            own[name] = self._known[name] = value
        return own

    def expand(self, written: str) -> str:
        return re.sub(r"\$\$|\$\(([\w.-]+)\)", self._value, written)

    def _value(self, found: re.Match[str]) -> str:
        value = self._known.get(found[1], found[0]) if found[1] else "$"
        self._added += len(value)
        if self._added > MAX_EXPANDED:
            raise InputError(f"{self._path}: its $(NAME) references grow without end; is it the right file?")
        return value
