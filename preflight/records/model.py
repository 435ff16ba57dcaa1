"""A model's size, as learnt from its files."""

from typing import NamedTuple


class WeightsFile(NamedTuple):
    """One weights file, or a set of shards."""

    format: str  # safetensors or torch
    total_bytes: int  # of all its tensors, optimizer state included
    largest_shard_bytes: int
    parameters: int | None  # the model's alone
    dtype: str | None  # of most of its bytes
    unsafe_globals: tuple[str, ...] = ()  # what its pickle names and `weights_only` refuses: `models.net.Detector`


class Linear(NamedTuple):
    name: str  # as `target_modules` names it
    role: str  # q, k, v, qkv, o, gate, up, gate_up or down; `latent` for MLA's low-rank steps
    inputs: int
    outputs: int
    copies: int = 1  # one per expert
    uses: int = 1  # how many of the copies a token passes through

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * self.copies


class Layers(NamedTuple):
    """Transformer layers that are all alike. Widths are numbers per token, in one layer."""

    repeats: int
    parameters: int  # of one layer
    linears: tuple[Linear, ...]
    heads: int
    query_width: int
    key_width: int
    normed_width: int  # of all its norms together
    dropout_width: int = 0  # of all its dropouts outside attention
    attention_dropout: bool = False
    mlp_dropout: bool = False  # after the activation function
    cross_attention: bool = False
    tokens: int | None = None  # where the architecture fixes them: an image's patches


class Architecture(NamedTuple):
    hidden: int
    stacks: tuple[Layers, ...]
    embedding: int  # parameters in the token embedding
    logits: int  # per token; 0 for a head that classifies a whole sample
    tied: bool  # the head is the embedding
    norm: str  # `layer`, `rms`, or `rms32`, which also scales in fp32
    activation: str  # the MLP's, as transformers names it
    default_targets: tuple[str, ...]  # the roles that PEFT adapts unless told otherwise
    masked: bool = False  # an encoder, whose head is usually replaced to fine-tune it
    fp32_loss: bool = True  # logits are raised to fp32 for the loss
    fp32_softmax: bool = True  # and so are the scores of eager attention
    capped_logits: bool = False  # Gemma 2's tanh keeps one more copy
    sdpa: str = "always"  # whether transformers has fused attention for it: `always`, `lately` or `never`
    input_values: int = 0  # what a sample that is no text keeps before the first layer: pixels, convolved frames


class ModelSize(NamedTuple):
    parameters: int
    source: str  # `config.json`, `safetensors headers`, `the built-in table`
    guessed: bool = False  # taken from a size in the name
    dtype: str | None = None  # as stored
    weights: WeightsFile | None = None
    architecture: Architecture | None = None
    quant_bits: int | None = None  # its linear layers are stored quantized
    approximate: bool = False  # `architecture` leaves out a vision tower, or is assumed for an unknown family
