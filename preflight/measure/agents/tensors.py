"""Finding the tensors in nested values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


def tensor_bytes(value: object) -> int:
    """Of its dense tensors. A sharded tensor counts its own shard."""
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors_in(value))
    return sum(tensor.numel() * tensor.element_size() for tensor in local if tensor.layout == torch.strided)


def is_plain(value: Any) -> bool:
    """A dense tensor with data of its own in RAM."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and value.is_cpu
