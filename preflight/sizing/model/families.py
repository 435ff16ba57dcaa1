"""Reading a config by the rules in `families.json`, which know each family's heads, dropouts and loss.

A rule names the family that it is `like` and the fields of `Shape` that differ; `keys` maps a field to the config keys
that set it. Families without a rule have a blueprint.
"""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from preflight.sizing.model import tables
from preflight.sizing.model.errors import CORRECT_IT, Unsized, dimension
from preflight.sizing.model.shape import Shape


@cache
def all_rules() -> dict[str, Any]:
    """Read the rules, by `model_type`."""
    with open(tables.path_of("families"), encoding="utf-8") as file:
        return dict(json.load(file))


def has_rule(name: Any) -> bool:
    """Tell whether a `model_type` has a rule."""
    return isinstance(name, str) and name in all_rules()


def _inherited(entry: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    own = dict(entry)
    values, keys = _inherited(all_rules()[own.pop("like")]) if "like" in own else ({}, {})
    keys |= own.pop("keys", {})
    return values | own, keys


def shape_of(family: str, config: Mapping[str, Any], **known: Any) -> Shape:
    """Read a config by its family's rule. `known` sets fields directly."""
    values, keys = _inherited({"like": family, **known})
    for field, names in keys.items():
        if key := next((name for name in names.split() if name in config), None):
            values[field] = _checked(key, config[key], Shape._field_defaults[field], values.get(field))
    shape = _with_quirks(Shape(**values), family, config)
    needed = ("hidden", "layers", "heads", "sparse_step", "patch" if shape.kind == "vision" else "vocab")
    if missing := [keys.get(field, field).split()[0] for field in needed if not getattr(shape, field)]:
        raise Unsized(f"{missing[0]} is missing or 0", CORRECT_IT)
    return shape.settled()


def _checked(key: str, value: Any, example: Any, default: Any) -> Any:
    if isinstance(example, str):
        return value if isinstance(value, str) else default or example
    if isinstance(example, bool):
        return value.lower() not in ("false", "0", "0.0", "") if isinstance(value, str) else bool(value)
    return dimension(key, value)


def _with_quirks(shape: Shape, family: str, config: Mapping[str, Any]) -> Shape:
    """The few settings that change more than one field."""

    def number(key: str) -> int:
        return dimension(key, config.get(key))

    if shape.activation.startswith("gated-"):  # T5 1.1
        activation = "gelu_new" if shape.activation == "gated-gelu" else shape.activation.removeprefix("gated-")
        return shape._replace(activation=activation, linears=shape.linears.replace("up=wi", "gate=wi_0 up=wi_1"))
    if family == "falcon" and config.get("new_decoder_architecture"):
        one_norm = number("num_ln_in_parallel_attn") == 1
        return shape._replace(multi_query=False, kv_heads=number("num_kv_heads"), one_norm=one_norm)
    if family == "deberta-v2" and config:
        buckets = 0 if config.get("position_buckets") == -1 else number("position_buckets")
        rows = 2 * (buckets or shape.positions) if config.get("relative_attention") else 0
        positions = shape.positions if config.get("position_biased_input", True) else 0
        return shape._replace(relative_rows=rows, positions=positions)
    if config.get("use_swiglu_ffn"):  # DINOv2 giant
        mlp = (shape.hidden * shape.mlp_ratio * 2 // 3 + 7) // 8 * 8
        return shape._replace(mlp=mlp, linears=shape.linears.replace("up=fc1", "gate_up=weights_in"))
    return shape
