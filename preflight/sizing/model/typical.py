"""A language model as they usually are at a given size, for when nothing else is known. It opens no file."""

import math
from functools import cache

from preflight.records.model import ModelSize
from preflight.sizing.model.count import describe
from preflight.sizing.model.shape import Shape

# The proportions of Llama 3 8B. Depth grows as from GPT-2 (12 layers) to it, and from it to its 70B (80 layers).
USUAL_SIZE, USUAL_LAYERS = 8e9, 32
DEPTH_EXPONENTS = (0.2, 0.4)
MLP_RATIO = 3.5
QUERIES_PER_KEY = 4
HEAD_DIM = 64
VOCABULARY = 128_256
SMALL_SIZE, SMALL_VOCABULARY = 300e6, 50_304  # GPT-2's
TIED_BELOW = 4e9
ACTIVE_EXPERTS = 8  # as in Qwen3's mixtures and DeepSeek-V3


@cache
def typical_model(parameters: int, active: int | None = None, vocabulary: int | None = None) -> ModelSize:
    """Guess dimensions that give about this count. A mixture of experts uses only `active` parameters for a token."""
    dense = min(active or parameters, parameters)
    usual = SMALL_VOCABULARY if dense < SMALL_SIZE else VOCABULARY
    shape = _dense_shape(dense, vocabulary or usual)
    if dense < parameters:
        expert = max(1, shape.mlp // ACTIVE_EXPERTS)
        idle = round((parameters - dense) / (3 * shape.hidden * expert * shape.layers))
        shape = shape._replace(experts=ACTIVE_EXPERTS + idle, active_experts=ACTIVE_EXPERTS, expert_mlp=expert)
    architecture = describe(shape.settled(), "language", 0)[1]
    return ModelSize(parameters, "its size", guessed=True, architecture=architecture, approximate=True)


def _dense_shape(parameters: int, vocabulary: int) -> Shape:
    shallower, deeper = DEPTH_EXPONENTS
    exponent = shallower if parameters < USUAL_SIZE else deeper
    layers = max(1, round(USUAL_LAYERS * (parameters / USUAL_SIZE) ** exponent))
    is_tied = parameters < TIED_BELOW
    # parameters = squares × hidden² + rows × hidden
    squares = layers * (2 + 2 / QUERIES_PER_KEY + 3 * MLP_RATIO)
    rows = vocabulary if is_tied else 2 * vocabulary
    hidden = max(1, round((math.sqrt(rows**2 + 4 * squares * parameters) - rows) / (2 * squares)))
    heads = max(1, round(hidden / HEAD_DIM))
    return Shape(
        vocab=vocabulary,
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=max(1, heads // QUERIES_PER_KEY),
        mlp=round(hidden * MLP_RATIO),
        tied=is_tied,
    )
