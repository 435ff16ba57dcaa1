"""A transformer's dimensions, given as a config's keys or as flags."""

import re
from collections.abc import Mapping
from typing import Any

from preflight.inputs import scalars
from preflight.job.dialects.toolkit.interpolation import UNKNOWN
from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.records.settings import Origin

LAYERS = "n_layer n_layers num_layers num_hidden_layers encoder_num_layers"
WIDTH = "d_model n_embd hidden_size hidden_dim embed_dim dim"
HEADS = "n_head n_heads num_heads num_attention_heads"
VOCABULARY = "padded_vocab_size vocab_size"

_OTHERS = (
    r"model_type|head_dim|kv_channels|(moe_(shared_expert_)?)?(intermediate|ffn_hidden)_(size|dim)|n_inner|bias|dropout|"
    r"n(um)?_(key_value|kv)_heads|n(um)?_query_groups|group_query_attention|swiglu|tie_word_embeddings|"
    r"untie_embeddings_and_output_weights|num_experts(_per_tok)?|moe_router_topk|block_size|n_positions|"
    r"max_position_embeddings"
)


def is_dimension(name: str) -> bool:
    """Say whether a flag or key names one of a transformer's dimensions."""
    return name in f"{LAYERS} {WIDTH} {HEADS} {VOCABULARY}".split() or bool(re.fullmatch(_OTHERS, name))


def _plain(value: str | float) -> Any:
    """`"1024"` and `1e3` are whole numbers."""
    try:
        return value if isinstance(value, bool) else scalars.integer(value)
    except ValueError:
        return value


def read_dimensions(section: ConfigReader, known: Mapping[str, Any] | None = None, origin: Origin = "stated") -> None:
    """Set `model.config` from the section's keys, if they give the layers and the width. `known` adds to them."""
    layers = section.tree.first(*LAYERS.split())
    if not (layers and section.count(layers) and section.count(*WIDTH.split())):
        return
    values = {name: section.tree.get(name) for name in section.tree.names() if is_dimension(name)}
    config = {name: _plain(value) for name, value in values.items() if isinstance(value, str | int | float)}
    is_whole = all(value is not UNKNOWN for value in values.values())
    section.state("model.config", {**(known or {}), **config}, layers, origin if is_whole else "guessed")
