"""A config's values as transformers settles them: older keys, aliases and its family's defaults included."""

from collections.abc import Mapping
from typing import Any

from preflight.sizing.model import tables
from preflight.sizing.model.errors import CORRECT_IT, Unsized, dimension
from preflight.sizing.model.expressions import ERRORS, evaluate, names_in
from preflight.sizing.model.older_keys import MAX_LAYERS, modernized

INDEX = "i"  # in a formula, the layer's number
BY_LAYER = "_by_layer"  # `head_dim_by_layer[i]` is `head_dim` as `per_layer_config` sets it for that layer
TEXT = "text_config"

# What a blueprint keeps the defaults of, although they shape no tensor. Each is known by several names.
HIDDEN = ("embed_dim", "hidden_size", "d_model")
HEADS = ("num_attention_heads", "num_heads", "attention_heads", "encoder_attention_heads", "n_head", "n_heads")
ACTIVATION = ("hidden_activation", "hidden_act", "mlp_hidden_act", "activation_function")
ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "ffn_config.moe_top_k")
LINEAR_STATE = ("linear_key_head_dim", "linear_head_dim")
MAMBA_STATE = ("mamba_d_state", "ssm_state_size", "state_size")
DESCRIBING = (
    *HIDDEN,
    *HEADS,
    *ACTIVATION,
    *ACTIVE_EXPERTS,
    *LINEAR_STATE,
    *MAMBA_STATE,
    *("num_hidden_layers", "final_logit_softcapping", "image_size", "patch_size", "spatial_merge_size"),
    *("mm_tokens_per_image", "scale_factor", "downsample_factor", "pooling_kernel_size"),
)
_NEEDED = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_USUAL_FALLBACKS = {"head_dim": "hidden_size//num_attention_heads", "num_key_value_heads": "num_attention_heads"}
_GLOBAL_LAYERS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}  # Gemma 4's


class ConfigValues:
    """One config beside the blueprint of its family."""

    def __init__(self, blueprint: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self.blueprint = blueprint
        aliases = blueprint.get("aliases", {})
        stated = modernized(config)
        self._stated = stated | {key: stated[alias] for alias, key in aliases.items() if stated.get(alias)}
        self._settled: dict[str, Any] = {}
        children = blueprint.get("children", {})
        self.children = {key: inner for key in children if (inner := self._child(key, children[key]))}

    def get(self, name: str) -> Any:
        """Give the value of a key, which is dotted if it belongs to an inner config."""
        if name not in self._settled:
            self._settled[name] = None  # a default that refers to itself ends here
            self._settled[name] = self._settle(name)
        return self._settled[name]

    def number(self, *names: str) -> int:
        """Give the first of these keys that is a positive whole number, or 0."""
        return next((value for name in names if type(value := self.get(name)) is int and value > 0), 0)

    def size(self, formula: str | int, layer: int = 0) -> int:
        """Work out one of the blueprint's formulas."""
        try:
            size = int(evaluate(formula, lambda name: layer if name == INDEX else self.get(name)))
        except ERRORS:
            size = -1
        if size < 0:
            keys = sorted(names_in(formula) - {INDEX})
            unset = [key for key in keys if self.get(key) is None]
            raise Unsized(f"no size follows from {', '.join((unset or keys)[:4])}", CORRECT_IT)
        return size

    def _child(self, key: str, child: Mapping[str, Any]) -> "ConfigValues | None":
        config = self._stated.get(key)
        if not isinstance(config, dict):
            is_flat = key == TEXT and "hidden_size" in self._stated  # Qwen2-VL's, before transformers 4.53
            config = {**self._stated, "model_type": None} if is_flat else child["default"]
        if config is None:
            return None
        family = child["family"] if child["is_fixed"] else config.get("model_type") or child["family"]
        blueprint = tables.entry("blueprints", family)
        if blueprint is None:
            raise UnknownFamily(family)
        return ConfigValues(blueprint, config)

    def _settle(self, name: str) -> Any:
        first, dot, rest = name.partition(".")
        default = self.blueprint["defaults"].get(name)
        if first in self.blueprint.get("children", {}):
            return self._of_child(first, rest, default)
        if name.endswith(BY_LAYER):
            return self._by_layer(name.removesuffix(BY_LAYER))
        if dot:
            return _nested(self._stated, name, default)
        if name == "tie_word_embeddings" and name not in self._stated:
            return _nested(self._stated, f"{TEXT}.{name}", default)
        value = self._stated.get(name, default)
        if value in (None, "auto") and (fallback := self._fallback(name)):
            return self.size(fallback)
        if isinstance(default, dict):
            return self._per_layer(name, default)
        return _checked(name, value) if type(default) is int and default > 0 else value

    def _fallback(self, name: str) -> str | int | None:
        """Give the formula for a key that a config leaves unset."""
        if own := self.blueprint.get("fallbacks", {}).get(name):
            return own  # type: ignore[no-any-return]
        usual = _USUAL_FALLBACKS.get(name)
        return usual if usual and all(self.number(key) for key in names_in(usual)) else None

    def _of_child(self, key: str, name: str, default: Any) -> Any:
        if key not in self.children:
            return None
        value = self.children[key].get(name) if name else True
        return default if value is None else value

    def _per_layer(self, name: str, pattern: dict[str, Any]) -> Any:
        """Make a list with an item for each layer. A config may give one number for all of them."""
        stated, layers = self._stated.get(name), min(self.number("num_hidden_layers"), MAX_LAYERS)
        if stated is None:
            return (pattern["first"] + pattern["then"] * layers)[:layers]
        return [stated] * layers if isinstance(stated, int) else stated

    def _by_layer(self, key: str) -> list[Any]:
        values = [self.get(key)] * min(self.number("num_hidden_layers"), MAX_LAYERS)
        overrides = self._stated.get("per_layer_config")
        if isinstance(overrides, dict):
            numbered = {str(layer).lstrip("0") or "0": own for layer, own in overrides.items()}
            return [_nested(numbered, f"{layer}.{key}", value) for layer, value in enumerate(values)]
        wide = self.number(_GLOBAL_LAYERS.get(key, key))
        if not wide or (key == "num_key_value_heads" and self.get("attention_k_eq_v") is False):
            return values
        kinds = self.get("layer_types") or ()
        return [wide if kind == "full_attention" else value for kind, value in zip(kinds, values, strict=False)]


class UnknownFamily(Exception):
    """A multimodal config holds a model that has no blueprint."""


def _checked(name: str, value: Any) -> Any:
    """Check a key that is a size by default. Some switch their part off with null or -1, or differ by layer."""
    if name not in _NEEDED:
        return value if value in (None, -1) or isinstance(value, list) else dimension(name, value)
    if size := dimension(name, value):
        return size
    raise Unsized(f"{name} is missing or 0", CORRECT_IT)


def _nested(config: Any, name: str, default: Any) -> Any:
    for step in name.split("."):
        if not isinstance(config, dict) or step not in config:
            return default
        config = config[step]
    return config
