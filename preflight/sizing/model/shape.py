"""A plain transformer's dimensions."""

from typing import NamedTuple


class Shape(NamedTuple):
    """The fields that a rule of `families.json` sets. The defaults are Llama's."""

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
    # Experts
    experts: int = 0
    active_experts: int = 1
    expert_mlp: int = 0  # 0: `mlp`
    shared_experts: int = 0
    shared_mlp: int = 0  # 0: `expert_mlp`
    dense_layers: int = 0
    sparse_step: int = 1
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

    def settled(self) -> "Shape":
        """Work out each size that was left at 0."""
        mlp = self.mlp or self.hidden * self.mlp_ratio
        return self._replace(
            kv_heads=1 if self.multi_query else self.kv_heads or self.heads,
            head_dim=self.head_dim or self.hidden // self.heads,
            mlp=mlp,
            expert_mlp=self.expert_mlp or mlp,
            shared_mlp=self.shared_mlp or self.expert_mlp or mlp,
            decoder_layers=self.decoder_layers or self.layers,
            decoder_mlp=self.decoder_mlp or mlp,
            embedding_width=self.embedding_width or self.hidden,
            norms=1 if self.one_norm else self.norms,
        )
