"""A model's size, as learnt from its files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightsFile:
    """One weights file, or a set of shards."""

    format: str  # safetensors or torch
    total_bytes: int  # of all its tensors, optimizer state included
    largest_shard_bytes: int
    parameters: int | None  # the model's alone
    dtype: str | None  # of most of its bytes


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    source: str  # `config.json`, `safetensors headers`, `the built-in table`
    guessed: bool = False  # taken from a size in the name
    dtype: str | None = None  # as stored
    weights: WeightsFile | None = None
