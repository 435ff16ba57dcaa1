"""From a transformer's dimensions to its layers and its exact parameter count."""

from preflight.records.model import Architecture, Layers, Linear
from preflight.sizing.model.shape import Shape

CONVOLUTION_TAPS = 3  # Whisper's two input convolutions; the second halves the frames


def describe(shape: Shape, head: str, labels: int) -> tuple[int, Architecture]:
    """Count a model and describe its layers.

    `head` is `language`, `sequence`, `token`, `discriminator`, `pretraining` or `none`.
    """
    stacks = _stacks(shape)
    predicts = head in ("language", "pretraining") and shape.kind != "vision"
    in_layers = sum(stack.parameters * (1 if shape.shares_layers else stack.repeats) for stack in stacks)
    total = in_layers + _embeddings(shape) + _head(shape, head, labels)
    return total, Architecture(
        hidden=shape.hidden,
        stacks=stacks,
        embedding=shape.vocab * shape.embedding_width,
        # A bare decoder is loaded with a language head all the same.
        logits=shape.vocab if predicts or (head == "none" and "decoder" in shape.kind) else 0,
        tied=shape.tied,
        norm=shape.norm,
        activation=shape.activation,
        default_targets=tuple(shape.default_targets.split()),
        masked=shape.kind == "encoder" or head == "none",
        fp32_loss=shape.fp32_loss,
        fp32_softmax=shape.fp32_softmax,
        sdpa=shape.sdpa,
        input_values=_input_values(shape),
    )


def _input_values(shape: Shape) -> int:
    """Whisper keeps its mel frames, and what its convolutions make of them before and after the activation."""
    return shape.channels * shape.image**2 + shape.frames * (2 * shape.channels + 5 * shape.hidden)


def _patches(shape: Shape) -> int:
    return (shape.image // shape.patch) ** 2 + shape.class_tokens if shape.patch else 0


def _stacks(shape: Shape) -> tuple[Layers, ...]:
    sparse = max(0, shape.layers // shape.sparse_step - shape.dense_layers) if shape.experts else 0
    dense = _layers(shape, shape.layers - sparse, _mlp(shape, shape.mlp))
    stacks = [dense._replace(tokens=_patches(shape) + shape.registers or shape.frames or None)]
    if sparse:
        linears = _mlp(shape, shape.expert_mlp, shape.experts, min(shape.active_experts, shape.experts))
        linears += _mlp(shape, shape.shared_mlp * shape.shared_experts) if shape.shared_experts else ()
        router = shape.experts * shape.hidden + _if(shape.mlp_bias, shape.experts)
        stacks.append(_layers(shape, sparse, linears, router))
    if shape.kind == "encoder-decoder":
        stacks.append(_layers(shape, shape.decoder_layers, _mlp(shape, shape.decoder_mlp), attentions=2))
    return tuple(stack for stack in stacks if stack.repeats)


def _named(shape: Shape, sizes: dict[str, tuple[int, int]]) -> tuple[Linear, ...]:
    names = (pair.split("=") for pair in shape.linears.split())
    return tuple(Linear(name, role, *sizes[role]) for role, name in names if role in sizes)


def _mlp(shape: Shape, width: int, copies: int = 1, uses: int = 1) -> tuple[Linear, ...]:
    hidden = shape.hidden
    sizes = {"gate": (hidden, width), "up": (hidden, width), "gate_up": (hidden, 2 * width), "down": (width, hidden)}
    return tuple(linear._replace(copies=copies, uses=uses) for linear in _named(shape, sizes))


def _layers(shape: Shape, repeats: int, mlp: tuple[Linear, ...], router: int = 0, attentions: int = 1) -> Layers:
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    sizes = {"q": (hidden, queries), "k": (hidden, keys), "v": (hidden, keys), "o": (queries, hidden)}
    linears = _named(shape, sizes | {"qkv": (hidden, queries + 2 * keys)}) * attentions + mlp
    biased = {"q": shape.qkv_bias, "v": shape.qkv_bias, "qkv": shape.qkv_bias, "o": shape.out_bias}
    biased["k"] = shape.qkv_bias and shape.key_bias
    biases = sum(linear.outputs * linear.copies for linear in linears if biased.get(linear.role, shape.mlp_bias))
    normed = (shape.norms + attentions - 1) * hidden
    vectors = normed * shape.norm_vectors + shape.layer_scales * hidden + _if(shape.sinks, shape.heads)
    return Layers(
        repeats=repeats,
        parameters=sum(linear.weights for linear in linears) + biases + vectors + router,
        linears=linears,
        heads=shape.heads,
        query_width=queries,
        key_width=keys,
        normed_width=normed,
        dropout_width=_if(shape.dropout, (attentions + 1) * hidden) + _if(shape.mlp_dropout, mlp[-1].inputs),
        attention_dropout=shape.attention_dropout,
        mlp_dropout=shape.mlp_dropout,
        cross_attention=attentions > 1,
    )


def _if(is_present: bool, size: int) -> int:
    """Count a part that only some families have."""
    return size if is_present else 0


def _embeddings(shape: Shape) -> int:
    hidden, width = shape.hidden, shape.embedding_width
    sides = 2 if shape.kind == "encoder-decoder" else 1
    total = (shape.vocab + shape.token_types) * width
    total += shape.relative_rows * hidden + sides * shape.buckets * shape.heads
    # An encoder adds positions and normalizes before it widens its embeddings; OPT does both after.
    stream = width if shape.kind == "encoder" else hidden
    total += sides * shape.outer_norms * shape.norm_vectors * stream
    if shape.positions:
        tables = 1 if shape.frames else sides  # an encoder of sound has one position a frame, counted below
        total += tables * (shape.positions + shape.extra_positions) * stream
    if width != hidden:
        total += (width + 1) * hidden if shape.kind == "encoder" else 2 * width * hidden
    if shape.patch:
        tokens = shape.class_tokens + shape.registers + _if(shape.mask_token, 1)
        total += (shape.channels * shape.patch**2 + 1 + _patches(shape) + tokens) * hidden
    if shape.frames:
        total += (CONVOLUTION_TAPS * (shape.channels + hidden) + 2 + shape.frames) * hidden
    return total


def _head(shape: Shape, head: str, labels: int) -> int:
    hidden, width = shape.hidden, shape.embedding_width
    pooler = (hidden + 1) * hidden
    if head == "none":
        return _if(shape.pooler, pooler)
    if head == "discriminator":
        return pooler + hidden + 1
    if shape.kind == "vision" or head in ("sequence", "token"):
        pools = shape.token_transform or (head == "sequence" and shape.kind in ("encoder", "encoder-decoder"))
        has_bias = shape.kind != "decoder" or head == "token"
        return _if(pools, pooler) + hidden * shape.pooled_tokens * labels + _if(has_bias, labels)
    total = _if(not shape.tied, shape.vocab * width) + _if(shape.head_bias, shape.vocab)
    if shape.kind == "encoder":  # a dense layer and a norm come first
        total += (hidden + shape.norm_vectors) * width + _if(shape.mlp_bias, width)
    if head == "pretraining" and shape.pooler:  # it also tells whether two sentences follow each other
        total += pooler + 2 * (hidden + 1)
    return total
