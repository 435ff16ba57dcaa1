"""A model's size, as learnt from its files."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

Mixer = Literal["attention", "mamba", "linear", "convolution", "none"]
Arithmetic = Literal["fp32", "mixed", "half"]  # `mixed` is autocast over fp32 weights
Pass = Literal["full", "checkpointed", "adapters", "checkpointed adapters", "inference"]


class WeightsFile(NamedTuple):
    """One weights file, or a set of shards."""

    format: str  # safetensors or torch
    total_bytes: int  # of all its tensors, optimizer state included
    largest_shard_bytes: int
    parameters: int | None  # the model's alone
    dtype: str | None  # of most of its bytes
    unsafe_globals: tuple[str, ...] = ()  # what its pickle names and `weights_only` refuses: `models.net.Detector`


class Linear(NamedTuple):
    """A linear layer, or one of each expert."""

    name: str  # as `target_modules` names it
    # q, k, v, qkv, o, gate, up, gate_up or down; `latent` for MLA's low-rank steps and other inner projections;
    # `mix_in` and `mix_out` around a mixer that is not attention
    role: str
    inputs: int
    outputs: int
    copies: int = 1  # one per expert
    uses: int = 1  # how many of the copies a token passes through

    @property
    def weights(self) -> int:
        """The numbers in all its copies."""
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
    mixer: Mixer = "attention"  # with any other, `heads`, `query_width` and `key_width` are 0 unless it has both
    state_width: int = 0  # of a recurrent mixer's state, which only a fused kernel does not write out

    @property
    def expert_parameters(self) -> int:
        """The part of `parameters` that expert parallelism splits."""
        return sum(linear.weights for linear in self.linears if linear.copies > 1)


class Architecture(NamedTuple):
    """A transformer's dimensions. A layer may lack an MLP, and `stacks` are not in the order of the layers."""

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


class Part(NamedTuple):
    """What a multimodal model holds beside its language model."""

    name: str  # `vision`, `audio` or `projector`, as in `model.frozen`
    parameters: int
    architecture: Architecture | None = None  # a tower's layers; `tokens` is per image, or None if any size is taken
    merge: int = 1  # how many of the tower's tokens become one of the language model's


class Footprint(NamedTuple):
    """The most that one sample adds to weights, gradients and optimizer state, in bytes."""

    per_pixel: float
    fixed: int = 0  # what does not follow the image's size, such as a prompt's tokens


class NamedNetwork(NamedTuple):
    """A named architecture, as measured. Memory is linear in the pixels, as attention is fused or windowed."""

    input_shape: tuple[int, ...]  # its usual sample, channels first; for a denoiser, the image and not its latent
    footprints: Mapping[tuple[Pass, Arithmetic], Footprint]
    attention_widths: int = 0  # inputs + outputs of its attention projections: LoRA's parameters per unit of rank
    linear_widths: int = 0  # the same of all its linear layers
    linear_weights: int = 0  # the parameters that quantization shrinks

    def sample_bytes(self, kind: Pass, arithmetic: Arithmetic, shape: tuple[int, ...] | None = None) -> int | None:
        """Scale the footprint to a sample of this shape. None where that pass was not measured."""
        footprint = self.footprints.get((kind, arithmetic))
        if footprint is None:
            return None
        sides = shape or self.input_shape
        pixels = math.prod(sides[1:] if len(sides) > 2 else sides)
        return footprint.fixed + round(footprint.per_pixel * pixels)


class ModelSize(NamedTuple):
    """What is known of one model. Of a diffusion pipeline, that is its denoiser."""

    parameters: int  # `parts` included
    source: str  # `config.json`, `safetensors headers`, `the built-in table`
    guessed: bool = False  # from a size in the name, or a name that only resembles a known one
    dtype: str | None = None  # as stored
    weights: WeightsFile | None = None
    architecture: Architecture | None = None
    quant_bits: int | None = None  # its linear layers are stored quantized
    approximate: bool = False  # `architecture` is assumed: for an unknown family, or as typical of its size
    parts: tuple[Part, ...] = ()  # `architecture` is the language model's
    network: NamedNetwork | None = None  # in place of `architecture`, for a named one that is no plain transformer
    companions: tuple[tuple[str, "ModelSize"], ...] = ()  # a pipeline's frozen models by role; see `Sizes.models`
    packed_bits: int | None = None  # it is stored in fp8 or fp4, which most trainers widen and some keep

    def part_parameters(self, name: str) -> int:
        """Count one part. `language` is all that `parts` leave."""
        if name == "language":
            return self.parameters - sum(part.parameters for part in self.parts)
        return sum(part.parameters for part in self.parts if part.name == name)
