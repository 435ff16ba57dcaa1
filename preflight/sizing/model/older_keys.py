"""Keys of published configs that transformers rewrites when it loads them."""

from collections.abc import Mapping
from typing import Any

from preflight.sizing.model.errors import dimension

MAX_LAYERS = 4096

_RENAMED = {
    "block_ff_dim": "intermediate_size",
    "tie_embedding": "tie_word_embeddings",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_expand": "expand",
    "mamba_conv_bias": "use_conv_bias",
}
_LAYER_TYPES = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    "deepseek_sparse_attention": "indexed_attention",
    "qwen_sparse_attention": "indexed_attention",
    "minimax_m3_sparse": "indexed_attention",
}
_NEMOTRON_LETTERS = {"M": "linear_attention", "E": "moe", "*": "full_attention", "-": "mlp"}
_DEEPSEEK_RATIOS = {"0": "sliding_attention", "4": "compressed_sparse_attention", "128": "heavily_compressed_attention"}


def modernized(config: Mapping[str, Any]) -> dict[str, Any]:
    """Add today's keys for the older ones that a config has."""
    found = dict(config) | {new: config[old] for old, new in _RENAMED.items() if old in config}
    layers = range(min(dimension("num_hidden_layers", config.get("num_hidden_layers")), MAX_LAYERS))
    if kinds := _layer_types(config, layers):
        found["layer_types"] = [_LAYER_TYPES.get(str(kind), kind) for kind in kinds]
    if not config.get("mlp_layer_types"):
        found["mlp_layer_types"] = _mlp_layer_types(config, layers)
    if config.get("moe_layers") is None:
        step = dimension("interleave_moe_layer_step", config.get("interleave_moe_layer_step")) or 1
        found["moe_layers"] = range(step - 1, MAX_LAYERS, step)
    return found


def _layer_types(config: Mapping[str, Any], layers: range) -> list[Any] | None:
    if isinstance(stated := config.get("layer_types") or config.get("layers_block_type"), list):
        return stated
    if isinstance(letters := config.get("hybrid_override_pattern"), str):
        return [_NEMOTRON_LETTERS.get(letter) for letter in letters]
    if isinstance(ratios := config.get("compress_ratios"), list):
        return [_DEEPSEEK_RATIOS.get(str(ratio)) for ratio in ratios]
    if isinstance(full := config.get("full_attn_idxs"), list):
        return ["full_attention" if layer in full else "conv" for layer in layers]
    if interval := dimension("full_attention_interval", config.get("full_attention_interval")):
        return ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in layers]
    return None


def _mlp_layer_types(config: Mapping[str, Any], layers: range) -> list[str] | None:
    if isinstance(sparse := config.get("moe_layer_freq"), list):
        return ["sparse" if is_sparse else "dense" for is_sparse in sparse]
    if "first_k_dense_replace" not in config:
        return None
    dense = dimension("first_k_dense_replace", config["first_k_dense_replace"])
    return ["dense" if layer < dense else "sparse" for layer in layers]
