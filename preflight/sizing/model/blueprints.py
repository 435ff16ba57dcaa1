"""A model's size from the blueprint of its family: the shapes of its tensors, as formulas of its config's keys.

`tools/blueprints` derives them from transformers.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from preflight.records.model import Architecture, Layers, Linear, Mixer, ModelSize, Part
from preflight.sizing.model import config_values as keys
from preflight.sizing.model.config_values import INDEX, ConfigValues
from preflight.sizing.model.errors import CORRECT_IT, Unsized
from preflight.sizing.model.expressions import names_in
from preflight.sizing.model.older_keys import MAX_LAYERS

DEFAULT_TARGETS = ("q", "v", "qkv")
_SUMS = ("norms", "head_norms", "recurrence", "other", "projector")  # of a layer's tensors beside its linear ones
_QUERIES = ("q", "qkv")


class _Layer(NamedTuple):
    """One layer, with its formulas worked out."""

    linears: tuple[Linear, ...]
    norms: int
    head_norms: int  # of queries and keys
    recurrence: int
    other: int
    projector: int

    @property
    def parameters(self) -> int:
        vectors = self.norms + self.head_norms + self.recurrence + self.other + self.projector
        return vectors + sum(linear.weights for linear in self.linears)


class _Tower(NamedTuple):
    """What one config builds, without the configs inside it."""

    name: str  # language, vision, audio or projector
    values: ConfigValues
    layers: Counter[_Layer]
    parameters: int  # without the next two
    head: int
    projector: int


def size_blueprint(values: ConfigValues, source: str, has_head: bool = True, is_text_only: bool = False) -> ModelSize:
    """Count a model, with its language head or without, and describe its layers."""
    towers = _towers(values, "", has_head)
    if is_text_only:
        towers = [tower._replace(projector=0) for tower in towers]
        towers = [tower if tower.name == "language" else tower._replace(parameters=0) for tower in towers]
    total = sum(tower.parameters + tower.head + tower.projector for tower in towers)
    language = max(
        (tower for tower in towers if tower.name == "language"), key=lambda one: one.parameters, default=None
    )
    architecture = _architecture(language) if language else None
    if architecture:
        architecture = architecture._replace(tied=not any(tower.head > architecture.logits for tower in towers))
    parts = [_part(tower, values) for tower in towers if tower.name in ("vision", "audio") and tower.parameters]
    projector = sum(tower.projector + (tower.parameters if tower.name == "projector" else 0) for tower in towers)
    if projector:
        parts.append(Part("projector", projector))
    return ModelSize(total, source, architecture=architecture, parts=tuple(parts))


def _towers(values: ConfigValues, path: str, has_head: bool) -> list[_Tower]:
    blueprint = values.blueprint
    layers: Counter[_Layer] = Counter()
    for stack in blueprint.get("stacks", ()):
        layers.update(_layers(values, stack))
    projector = sum(layer.projector * repeats for layer, repeats in layers.items())
    in_layers = sum(layer.parameters * repeats for layer, repeats in layers.items())
    towers = [
        _Tower(
            name=_tower_name(path, blueprint),
            values=values,
            layers=layers,
            parameters=values.size(blueprint.get("outer", 0)) + in_layers - projector,
            head=values.size(blueprint.get("head", 0)) if has_head else 0,
            projector=values.size(blueprint.get("projector", 0)) + projector,
        )
    ]
    for key, child in values.children.items():
        towers += _towers(child, f"{path}{key}.", has_head and blueprint["children"][key]["has_head"])
    return towers


def _tower_name(path: str, blueprint: Mapping[str, Any]) -> str:
    if any(word in path for word in ("vision", "visual", "vq_", "image", "vit_")):
        return "vision"
    if any(word in path for word in ("audio", "speech", "talker", "wav")):
        return "audio"
    return "language" if "vocabulary" in blueprint or not (path or "children" in blueprint) else "projector"


def _layers(values: ConfigValues, stack: Mapping[str, Any]) -> Counter[_Layer]:
    count = values.size(stack["layers"])
    if count > MAX_LAYERS:
        raise Unsized(f"{stack['layers']} is more than {MAX_LAYERS:,}", CORRECT_IT)
    alike: dict[str | int, int] = {}
    varying: set[str | int] = set()  # the formulas that depend on a layer's place
    uses = values.number(*keys.ACTIVE_EXPERTS) or 1

    def size(formula: str | int, layer: int) -> int:
        if INDEX in names_in(formula):
            varying.add(formula)
            return values.size(formula, layer)
        if formula not in alike:
            alike[formula] = values.size(formula)
        return alike[formula]

    def worked_out(layer: int) -> _Layer:
        linears = tuple(
            Linear(name, role, size(inputs, layer), size(outputs, layer), copies, min(uses, copies))
            for name, role, inputs, outputs, how_many in stack.get("linears", ())
            if (copies := size(how_many, layer))
        )
        return _Layer(
            tuple(one for one in linears if one.weights), *(size(stack.get(name, 0), layer) for name in _SUMS)
        )

    layers: Counter[_Layer] = Counter()
    for layer in range(count):
        described = worked_out(layer)
        if not varying:
            return Counter({described: count})
        layers[described] += 1
    return layers


def _architecture(tower: _Tower) -> Architecture | None:
    values, blueprint = tower.values, tower.values.blueprint
    stacks = tuple(_described(layer, repeats, values) for layer, repeats in tower.layers.items() if layer.linears)
    rows, width = (values.size(side) for side in blueprint.get("vocabulary", (0, 0)))
    hidden = values.number(*keys.HIDDEN) or width
    if not stacks or not hidden:
        return None
    return Architecture(
        hidden=hidden,
        stacks=stacks,
        embedding=rows * width,
        logits=min(rows, values.number("vocab_size") or rows),
        tied=False,
        norm=blueprint.get("norm", "rms"),
        activation=next((name for key in keys.ACTIVATION if isinstance(name := values.get(key), str)), "silu"),
        default_targets=DEFAULT_TARGETS,
        capped_logits=bool(values.get("final_logit_softcapping")),
        sdpa="always" if blueprint.get("sdpa", True) else "never",
    )


def _described(layer: _Layer, repeats: int, values: ConfigValues) -> Layers:
    queries, key_width = _attention_widths(layer.linears)
    mixer = _mixer(layer, values) or ("attention" if queries else "none")
    mixed = sum(linear.inputs for linear in layer.linears if linear.role == "mix_out")
    return Layers(
        repeats=repeats,
        parameters=layer.parameters,
        linears=layer.linears,
        heads=(values.number(*keys.HEADS) or 1) if queries else 0,
        query_width=queries,
        key_width=key_width,
        normed_width=layer.norms + (queries + key_width if layer.head_norms else 0),
        attention_dropout=bool(queries and values.get("attention_dropout")),
        mixer=mixer,
        state_width=mixed * values.number(*keys.LINEAR_STATE, *keys.MAMBA_STATE) if layer.recurrence else 0,
    )


def _attention_widths(linears: tuple[Linear, ...]) -> tuple[int, int]:
    """Give the widths of the queries and of the keys."""
    by_role = {linear.role: linear for linear in reversed(linears)}
    if "o" not in by_role or not any(role in by_role for role in _QUERIES):
        return 0, 0
    if "qkv" in by_role:
        queries = by_role["o"].inputs
        return queries, max(0, by_role["qkv"].outputs - queries) // 2 or queries
    if "k" in by_role:  # `q` may hold a gate as well
        return by_role["o"].inputs, by_role["k"].outputs
    # Latent attention expands keys for every head, and a layer that borrows another's keys repeats them.
    queries = next((linear.outputs for linear in linears if linear.name == "q_b_proj"), by_role["q"].outputs)
    return queries, queries


def _mixer(layer: _Layer, values: ConfigValues) -> Mixer | None:
    if not any(linear.role == "mix_in" for linear in layer.linears):
        return None
    if not layer.recurrence:
        return "convolution"
    return "linear" if values.number(*keys.LINEAR_STATE) else "mamba"


def _part(tower: _Tower, outermost: ConfigValues) -> Part:
    values, architecture = tower.values, _architecture(tower)
    side = values.number("spatial_merge_size", "pooling_kernel_size") or outermost.number(
        "spatial_merge_size", "scale_factor", "downsample_factor"
    )
    merge = (side or 1) ** 2
    image, patch = values.number("image_size"), values.number("patch_size")
    patches = (image // patch) ** 2 if patch else 0
    if patches and (kept := outermost.number("mm_tokens_per_image")):
        merge = max(1, patches // kept)
    if architecture:
        stacks = tuple(stack._replace(tokens=patches or None) for stack in architecture.stacks)
        architecture = architecture._replace(stacks=stacks, embedding=0, logits=0)
    return Part(tower.name, tower.parameters, architecture, merge)
