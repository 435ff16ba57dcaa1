"""The configs that a family is built from: its default one, and others that take the other side of each test."""

import copy
import dataclasses
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from preflight.sizing.model.expressions import names_in
from tools.blueprints import symbols
from tools.blueprints.observing import Observation
from tools.blueprints.tracing import sub_configs, symbolic_builtins

FEW_LAYERS = 6
LAYER_KEYS = ("num_hidden_layers", "depth", "n_layer", "n_layers", "num_layers")
_SHAPES_NOTHING = r"token_i|rope_|eps|init|drop|cache|output_|dtype|sliding_window|is_decoder|add_cross|causal|return_"
_SIZE = r"(?:dim|size|heads|rank|experts|inner)$"
_OTHER_LAYER = {"linear_attention": "full_attention", "sparse": "dense", "full_attention": "sliding_attention"}
# Some defaults cannot be built without these.
_MISSING = {"head_dim": 128, "num_key_value_heads": 8, "pad_token_id": 0, "vocabulary_map": {"<image>": 0}}
_MISSING_SIZE = 8


def default_configs(family: str) -> Iterator[PreTrainedConfig]:
    """Yield a family's default config, and then the same with ever more of its gaps filled."""
    config = AutoConfig.for_model(family)
    yield config
    for _, part in sub_configs(config := copy.deepcopy(config)):
        vars(part).update({key: value for key, value in _MISSING.items() if vars(part).get(key, 0) is None})
    yield config
    for _, part in sub_configs(config := copy.deepcopy(config)):
        unset = [key for key, value in vars(part).items() if value is None and re.search(_SIZE + "|per_tok$", key)]
        vars(part).update(dict.fromkeys(unset, _MISSING_SIZE), **_missing_elsewhere(part))
    yield config


def _missing_elsewhere(config: PreTrainedConfig) -> dict[str, Any]:
    values = vars(config)
    found: dict[str, Any] = {"is_decoder": True, "rope_theta": 10_000.0}
    for key, kinds in (("layer_types", ("conv", "full_attention")), ("mlp_layer_types", ("dense", "sparse"))):
        if values.get(key, ()) is None:
            found[key] = [kinds[layer % 2] for layer in range(config.num_hidden_layers)]
    if values.get("hidden_size", 0) % (values.get("num_attention_heads") or 1):
        found["num_attention_heads"] = _MISSING_SIZE
    return found


def changed(config: PreTrainedConfig, name: str, value: Any) -> PreTrainedConfig:
    """Copy a config with one dotted key changed, and with few layers, as they are slow to build."""
    config = copy.deepcopy(config)
    parts = dict(sub_configs(config))
    for part in parts.values():
        if not part.is_heterogeneous:
            vars(part).update({key: FEW_LAYERS for key in LAYER_KEYS if (vars(part).get(key) or 0) > FEW_LAYERS})
    path, dot, key = name.rpartition(".")
    vars(parts[path + dot])[key] = value
    return config


def changes(observation: Observation) -> Iterator[tuple[str, Any]]:
    """List the values of single keys that may lead to other tensors."""
    parts = dict(sub_configs(observation.config))
    tested = {name for text in observation.conditions if "e-" not in text for name in names_in(text)}
    for name in dict.fromkeys([*observation.keys, "tie_word_embeddings"]):
        path, dot, key = name.rpartition(".")
        part = parts.get(path + dot)
        if part is None or name.partition(".")[0] in observation.children or re.search(_SHAPES_NOTHING, key):
            continue
        if key in vars(part) or not hasattr(type(part), key):
            yield from ((name, value) for value in _other_values(part, key, name in tested))


def _other_values(config: PreTrainedConfig, key: str, is_tested: bool) -> list[Any]:
    value = vars(config).get(key)
    kind = str(next((field.type for field in dataclasses.fields(config) if field.name == key), ""))
    if isinstance(value, bool):
        return [not value]
    if value is None:
        return _values_for_none(config, key, kind)
    if isinstance(value, list) and key.endswith("types") and len(set(value)) == 1:
        return [[_OTHER_LAYER.get(item, item) if index % 2 else item for index, item in enumerate(value)]]
    if isinstance(value, list) and key.endswith(("layers", "idxs", "indices")):
        return [value[1::2] if value else [1]]
    if not isinstance(value, int | float) or key in LAYER_KEYS:
        return []
    others: list[Any] = [None] if "None" in kind and key not in fallbacks(type(config)) else []
    return others + ([other for other in (0, 1, 2, 2 * value) if other != value] if is_tested else [])


def _values_for_none(config: PreTrainedConfig, key: str, kind: str) -> list[Any]:
    if inner := config.sub_configs_defaults.get(key) if config.sub_configs_defaults else None:
        return [inner.default_config] if inner.optional else []
    if "list" in kind.lower() and "int | " not in kind:
        return []
    if "bool" in kind or (not kind and not re.search(_SIZE, key)):
        return [True, False]
    if "float" in kind:
        return [2.0]
    return [_MISSING.get(key, 96)] if "int" in kind or not kind else []


_fallbacks: dict[type, dict[str, str]] = {}


def fallbacks(config_class: Any) -> dict[str, str]:
    """Find how a config works out each key that it is not given, by making it from symbols."""
    if config_class not in _fallbacks:
        fields = [field for field in dataclasses.fields(config_class) if type(field.default) in (int, float)]
        given = {field.name: symbols.symbol(field.default, field.name) for field in fields}
        found = _fallbacks[config_class] = _worked_out(config_class, given)
        for key in [field.name for field in fields if "None" in str(field.type) and re.search(_SIZE, field.name)]:
            if formula := _worked_out(config_class, given | {key: None}).get(key):
                found[key] = formula
    return _fallbacks[config_class]


def _worked_out(config_class: Any, given: dict[str, Any]) -> dict[str, str]:
    with suppress(Exception), symbolic_builtins(config_class()):
        values = vars(config_class(**given))
        formulas = {key: value.formula for key, value in values.items() if isinstance(value, symbols.Whole)}
        return {key: formula for key, formula in formulas.items() if key not in names_in(formula)}
    return {}
