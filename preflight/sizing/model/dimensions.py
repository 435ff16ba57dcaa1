"""A model that is given by its dimensions: `model.config`, in the names of any usual trainer."""

from collections.abc import Mapping
from typing import Any

from preflight.records.model import ModelSize

SOURCE = "its dimensions"
PADDED_GPT2_VOCABULARY = 50_304  # what nanoGPT and Megatron use unless a tokenizer says otherwise

# By config.json's name: those of GPT-2 and nanoGPT, Megatron, Meta's code, torchtune, litgpt and MPT.
_SPELLINGS = {
    "hidden_size": "n_embd d_model dim embed_dim",
    "num_hidden_layers": "n_layer n_layers num_layers",
    "num_attention_heads": "n_head n_heads num_heads",
    "num_key_value_heads": "num_query_groups n_query_groups n_kv_heads num_kv_heads",
    "head_dim": "kv_channels head_size",
    "intermediate_size": "n_inner ffn_hidden_size intermediate_dim d_ff",
    "vocab_size": "padded_vocab_size",
    "max_position_embeddings": "n_positions block_size",
    "num_experts": "num_local_experts n_routed_experts",
    "num_experts_per_tok": "moe_router_topk",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
}
_NEEDED = ("hidden_size", "num_hidden_layers", "num_attention_heads")
_GPT2_NAMES = ("n_embd", "n_layer", "d_model")
_MEGATRON_NAMES = ("num_layers", "num_attention_heads")
MEGATRON_DROPOUT = 0.1


def in_usual_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Add config.json's name for each dimension that is given under another."""
    found = {key: value for key, value in config.items() if value is not None}
    for usual, others in _SPELLINGS.items():
        for other in others.split():
            if other in found and (usual not in found or other == "padded_vocab_size"):
                found[usual] = found[other]
    if found.get("group_query_attention") is False:
        found.pop("num_key_value_heads", None)
    if "untie_embeddings_and_output_weights" in found:
        found["tie_word_embeddings"] = not found["untie_embeddings_and_output_weights"]
    return found


def size_dimensions(stated: Mapping[str, Any]) -> ModelSize | None:
    """Count the model. None if its width, depth or heads are missing; a guess if its vocabulary is."""
    from preflight.sizing.model.config import size_config

    config = in_usual_names(stated)
    if "model_type" in config and (size := size_config(config, SOURCE)) and not size.guessed:
        return size
    if not all(key in config for key in _NEEDED):
        return None
    is_guess = "vocab_size" not in config or "model_type" in config
    return _without_family({"vocab_size": PADDED_GPT2_VOCABULARY} | config)._replace(guessed=is_guess)


def _without_family(config: Mapping[str, Any]) -> ModelSize:
    from preflight.sizing.model.count import describe
    from preflight.sizing.model.errors import dimension
    from preflight.sizing.model.families import shape_of

    is_megatron = all(key in config for key in _MEGATRON_NAMES)
    is_gated = config.get("swiglu", not is_megatron and not any(key in config for key in _GPT2_NAMES))
    shape = shape_of("unknown", {"tie_word_embeddings": is_megatron or not is_gated, **config})
    if is_gated and "intermediate_size" not in config:  # as many weights as an MLP of four times the width
        shape = shape._replace(mlp=shape.hidden * 8 // 3)
    if "shared_expert_intermediate_size" in config:
        shape = shape._replace(shared_experts=1)
    if not is_gated:
        gpt2 = shape_of("gpt2", {})
        has_bias = bool(config.get("bias", not config.get("disable_bias_linear")))
        is_learnt = config.get("position_embedding_type", "learned_absolute") == "learned_absolute"
        positions = dimension("max_position_embeddings", config.get("max_position_embeddings"))
        shape = shape._replace(
            linears=gpt2.linears,
            activation="gelu",
            norm="layer",
            norm_vectors=2 if has_bias else 1,
            qkv_bias=has_bias,
            out_bias=has_bias,
            mlp_bias=has_bias,
            positions=positions if is_learnt else 0,
        )
    dropout = config.get("dropout", config.get("hidden_dropout", MEGATRON_DROPOUT if is_megatron else 0))
    total, architecture = describe(shape._replace(dropout=bool(dropout)), "language", 0)
    return ModelSize(total, SOURCE, architecture=architecture)
