"""A transformer's dimensions, read from a Hugging Face config by the rules in `families.json`."""

import json
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

MAX_DIMENSION = 2**24


class Unsized(Exception):
    """The message says what is wrong with a file; `fix` says what to do."""

    def __init__(self, problem: str, fix: str = "fetch it again, or set model.params") -> None:
        super().__init__(problem)
        self.fix = fix


class Shape(NamedTuple):
    """A family gives each field a value, and under `keys` the config keys that override it. Defaults are Llama's."""

    kind: str = "decoder"  # or encoder, encoder-decoder, vision
    vocab: int = 0
    hidden: int = 0
    layers: int = 0
    shares_layers: bool = False  # ALBERT runs one layer many times
    heads: int = 0
    kv_heads: int = 0  # 0: as many as `heads`
    multi_query: bool = False  # one key head
    head_dim: int = 0  # 0: hidden / heads
    mlp: int = 0  # 0: hidden × `mlp_ratio`
    mlp_ratio: int = 4
    activation: str = "silu"
    linears: str = "q=q_proj k=k_proj v=v_proj o=o_proj gate=gate_proj up=up_proj down=down_proj"  # role=name
    default_targets: str = "q v qkv"
    qkv_bias: bool = False
    key_bias: bool = True  # where q and v have one
    out_bias: bool = False
    mlp_bias: bool = False
    sinks: bool = False  # one number per head
    layer_scales: int = 0  # vectors per layer
    sdpa: str = "always"  # `lately` or `never`, where transformers lacked or lacks fused attention for it
    # Norms and dropout
    norm: str = "rms"
    norm_vectors: int = 1  # 2 with a bias
    norms: int = 2  # per layer
    one_norm: bool = False  # attention and the MLP run side by side
    outer_norms: int = 1  # per stack of layers
    qk_norm: str = ""  # `head`: one weight that all heads share; `full`: one each
    use_qk_norm: bool = True
    dropout: bool = False
    attention_dropout: bool = False
    mlp_dropout: bool = False
    # Embeddings and the head
    embedding_width: int = 0  # 0: hidden
    positions: int = 0  # learnt ones
    extra_positions: int = 0
    token_types: int = 0
    buckets: int = 0  # of relative positions
    relative_rows: int = 0  # DeBERTa's relative embeddings
    tied: bool = False
    head_bias: bool = False
    pooler: bool = False
    token_transform: bool = False  # every head, not only the language head, starts with a dense layer and a norm
    pooled_tokens: int = 1
    fp32_loss: bool = True
    fp32_softmax: bool = True
    capped_logits: bool = False
    # Experts
    experts: int = 0
    active_experts: int = 1
    expert_mlp: int = 0  # 0: `mlp`
    shared_experts: int = 0
    shared_mlp: int = 0  # 0: `expert_mlp`
    shared_gate: bool = False
    dense_layers: int = 0
    sparse_step: int = 1
    # Latent attention
    q_rank: int = 0
    kv_rank: int = 0
    rope_dim: int = 0
    value_dim: int = 0
    # Encoder-decoders, images and sound
    decoder_layers: int = 0  # 0: `layers`
    decoder_mlp: int = 0  # 0: `mlp`
    image: int = 0
    patch: int = 0
    channels: int = 0
    class_tokens: int = 0
    registers: int = 0  # tokens without a position
    mask_token: bool = False
    frames: int = 0


@cache
def packaged(name: str) -> dict[str, Any]:
    """A table that ships beside this file."""
    with open(os.path.join(os.path.dirname(__file__), name), encoding="utf-8") as file:
        table: dict[str, Any] = json.load(file)
    return table


def is_family(name: Any) -> bool:
    return isinstance(name, str) and name in packaged("families.json")


def _inherited(entry: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    own = dict(entry)
    values, keys = _inherited(packaged("families.json")[own.pop("like")]) if "like" in own else ({}, {})
    keys |= own.pop("keys", {})
    return values | own, keys


def shape_of(family: str, config: Mapping[str, Any], **known: Any) -> Shape:
    """`known` sets fields directly, as a line of the built-in table does."""
    values, keys = _inherited({"like": family, **known})
    for field, names in keys.items():
        if key := next((name for name in names.split() if name in config), None):
            values[field] = _checked(key, config[key], Shape._field_defaults[field], values.get(field))
    shape = _with_quirks(Shape(**values), family, config)
    needed = ("hidden", "layers", "heads", "sparse_step", "patch" if shape.kind == "vision" else "vocab")
    if missing := [keys.get(field, field).split()[0] for field in needed if not getattr(shape, field)]:
        raise Unsized(f"{missing[0]} is missing or 0", "correct it, or set model.params")
    mlp = shape.mlp or shape.hidden * shape.mlp_ratio
    return shape._replace(
        kv_heads=1 if shape.multi_query else shape.kv_heads or shape.heads,
        head_dim=shape.head_dim or shape.hidden // shape.heads,
        mlp=mlp,
        expert_mlp=shape.expert_mlp or mlp,
        shared_mlp=shape.shared_mlp or shape.expert_mlp or mlp,
        decoder_layers=shape.decoder_layers or shape.layers,
        decoder_mlp=shape.decoder_mlp or mlp,
        embedding_width=shape.embedding_width or shape.hidden,
        norms=1 if shape.one_norm else shape.norms,
        qk_norm=shape.qk_norm if shape.use_qk_norm else "",
    )


def _checked(key: str, value: Any, example: Any, default: Any) -> Any:
    if isinstance(example, str):
        return value if isinstance(value, str) else default or example
    if isinstance(example, bool):
        return value.lower() not in ("false", "0", "0.0", "") if isinstance(value, str) else bool(value)
    return dimension(key, value)


def dimension(key: str, value: Any) -> int:
    """Null is 0, which stands for a derived value. A square image may be written as a pair."""
    if isinstance(value, list) and value and all(side == value[0] for side in value):
        value = value[0]
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 10:
        value = int(value)
    if value is None:
        return 0
    if not isinstance(value, int | float) or not 0 <= value <= MAX_DIMENSION or value != int(value):
        raise Unsized(f"{key} is not a whole number from 0 to {MAX_DIMENSION:,}", "correct it, or set model.params")
    return int(value)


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
    if family == "llama4_text" and isinstance(sparse := config.get("moe_layers"), list):
        return shape._replace(sparse_step=1, dense_layers=max(0, shape.layers - len(sparse)))
    if config.get("use_swiglu_ffn"):  # DINOv2 giant
        mlp = (shape.hidden * shape.mlp_ratio * 2 // 3 + 7) // 8 * 8
        return shape._replace(mlp=mlp, linears=shape.linears.replace("up=fc1", "gate_up=weights_in"))
    if isinstance(dense := config.get("mlp_only_layers"), list):
        return shape._replace(dense_layers=len(dense))
    return shape
