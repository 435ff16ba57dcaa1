"""What one build shows: for each config in it, the tensors that it shapes, as formulas of its keys."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from preflight.sizing.model.config_values import BY_LAYER, INDEX
from preflight.sizing.model.expressions import ERRORS, evaluate
from tools.blueprints import symbols
from tools.blueprints.tracing import Build, scope_of, sub_configs


class Weight(NamedTuple):
    """A parameter tensor. A linear layer's sides are its inputs and outputs."""

    kind: str  # linear, norm, embedding, head or other
    sides: tuple[str, ...]
    copies: str = "1"


Weights = dict[str, Weight]


@dataclass
class Observation:
    """The share of a build that belongs to one config."""

    config: PreTrainedConfig
    keys: list[str]
    conditions: list[str]
    outer: Weights = field(default_factory=dict)
    stacks: dict[str, tuple[str, list[Weights]]] = field(default_factory=dict)  # each with its length
    children: dict[str, bool] = field(default_factory=dict)  # inner configs, and whether each builds the head
    norm: str | None = None
    sdpa: bool = True

    def value(self, name: str, index: int = 0) -> Any:
        """Look a name up as the build saw it."""
        if name == INDEX:
            return index
        *path, key = name.split(".")
        config: Any = self.config
        for step in path:
            config = vars(config).get(step) if config else None
        if config and key.endswith(BY_LAYER):
            return {index: getattr(config.per_layer_config[index], key.removesuffix(BY_LAYER))}
        return vars(config).get(key) if config else None

    def works_out(self, formula: str, index: int = 0) -> Any:
        """Evaluate a formula; None where it cannot be."""
        try:
            return evaluate(formula, lambda name: self.value(name, index))
        except (*ERRORS, SyntaxError, NotImplementedError, AttributeError):
            return None


def observe(found: Build, config: PreTrainedConfig) -> dict[str, Observation]:
    """Split a build by the prefixes of its configs."""
    walk = _Walk(found, dict(sub_configs(config)))
    walk.visit(found.model, "", "")
    return walk.observations


class _Walk:
    def __init__(self, found: Build, configs: dict[str, PreTrainedConfig]) -> None:
        self._found, self._configs = found, configs
        self._seen: set[int] = set()
        self._embedding: Any = _attempt(found.model, "get_input_embeddings")
        self._head: Any = _attempt(found.model, "get_output_embeddings") or getattr(found.model, "lm_head", None)
        self.observations: dict[str, Observation] = {}
        self._enter("", found.model)

    def _enter(self, scope: str, module: nn.Module) -> None:
        keys = [key.removeprefix(scope) for key in self._found.keys if key.startswith(scope)]
        conditions = [text.replace(scope, "") for text in self._found.conditions if scope in text]
        sdpa = getattr(module, "_supports_sdpa", True)
        self.observations[scope] = Observation(self._configs[scope], keys, conditions, sdpa=sdpa)

    def visit(self, module: nn.Module, scope: str, path: str) -> None:
        inner = scope_of(module)
        if inner and inner.startswith(scope) and inner not in self.observations and _has_layers(module):
            self.observations[scope].children[inner.removeprefix(scope)[:-1]] = self._head in module.modules()
            self._enter(inner, module)
            scope, path = inner, ""
        observation = self.observations[scope]
        if length := self._length(module, scope, 0):
            layers = [dict(self._weights(layer, scope, "", index)) for index, layer in enumerate(module.children())]
            observation.stacks[_short(path)] = length, layers
            return
        for name, weight in self._own(module, scope, path, 0):
            observation.outer[_short(name)] = weight
        for name, child in module.named_children():
            self.visit(child, scope, f"{path}{name}.")

    def _length(self, module: Any, scope: str, index: int) -> str | None:
        if not isinstance(module, nn.ModuleList) or not getattr(module, "length", None):
            return None
        length = str(module.length).replace(scope, "")
        return length if self.observations[scope].works_out(length, index) == len(module) else None

    def _weights(self, module: nn.Module, scope: str, path: str, index: int) -> Iterator[tuple[str, Weight]]:
        """List a layer's tensors. Equal members of a list, such as experts, become copies."""
        yield from self._own(module, scope, path, index)
        members = {name: dict(self._weights(child, scope, "", index)) for name, child in module.named_children()}
        length, first = self._length(module, scope, index), next(iter(members.values()), {})
        if length and all(member == first for member in members.values()):
            yield from ((path + name, weight._replace(copies=length)) for name, weight in first.items())
        else:
            yield from (
                (f"{path}{member}.{name}", weight) for member in members for name, weight in members[member].items()
            )

    def _own(self, module: nn.Module, scope: str, path: str, index: int) -> Iterator[tuple[str, Weight]]:
        observation = self.observations[scope]
        is_norm = "Norm" in type(module).__name__ and not any(module.children())
        if is_norm and not observation.norm:
            observation.norm = _norm_kind(module)
        for name, parameter in module.named_parameters(recurse=False):
            # The head is tied to the embedding, not the other way round, whichever of them was made first.
            is_tied = module is self._head and parameter is getattr(self._embedding, "weight", None)
            if id(parameter) in self._seen or is_tied:
                continue
            self._seen.add(id(parameter))
            sides = tuple(_sides(parameter, observation, scope, index))
            kind = "norm" if is_norm and name == "weight" else self._kind(module, name, len(sides))
            if kind == "linear" and len(sides) == 3:
                yield path + name, Weight(kind, sides[1:], copies=sides[0])
            else:
                yield path + name, Weight(kind, sides[::-1] if isinstance(module, nn.Linear) else sides)

    def _kind(self, module: nn.Module, name: str, rank: int) -> str:
        if module is self._head:
            return "head"
        if module is self._embedding and rank == 2:
            return "embedding"
        is_stacked = rank == 3 and re.search("Expert|MoE|Moe", type(module).__name__)
        is_matrix = isinstance(module, nn.Linear | Conv1D) and name == "weight"
        return "linear" if is_matrix or is_stacked else "other"


def _has_layers(module: nn.Module) -> bool:
    return any(isinstance(child, nn.ModuleList) for child in module.modules())


def _attempt(model: nn.Module, method: str) -> Any:
    try:
        return getattr(model, method)()
    except (AttributeError, NotImplementedError):
        return None


def _short(path: str) -> str:
    """Drop the wrappers that differ between a model alone and the same model as a tower."""
    return re.sub(r"^(?:(?:model|vision_model|text_model)\.)+", "", path)


def _sides(parameter: Any, observation: Observation, scope: str, index: int) -> Iterator[str]:
    """Give each side's formula, or its number where the formula was lost on the way."""
    sides = getattr(parameter, "sides", None) or ()
    for axis, size in enumerate(parameter.shape):
        formula = symbols.formula(sides[axis]).replace(scope, "") if axis < len(sides) else ""
        yield formula if formula and observation.works_out(formula, index) == size else str(size)


def _norm_kind(module: nn.Module) -> str:
    """Llama's RMS norm returns to the stream's type before it scales; Gemma's scales in fp32."""
    if isinstance(module, nn.LayerNorm):
        return "layer"
    return (
        "rms"
        if re.search(r"weight \* \w+(?:\.to\(|$)|output \* self.weight$", inspect.getsource(module.forward), re.M)
        else "rms32"
    )
