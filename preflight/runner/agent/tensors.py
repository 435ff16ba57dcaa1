"""Finding the tensors in nested values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Find the tensors in a value, however it nests them."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for part in value:
            if isinstance(part, torch.Tensor):
                yield part
            elif part is not None and not isinstance(part, (int, float)):  # most of an operator's arguments
                yield from tensors_in(part)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))


def tensor_bytes(value: object) -> int:
    """Add up the sizes of its dense tensors. A sharded tensor counts its own shard."""
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors_in(value))
    return sum(tensor.numel() * tensor.element_size() for tensor in local if tensor.layout == torch.strided)


def is_plain(value: Any) -> bool:
    """Say whether it is a dense tensor with data of its own in RAM."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and value.is_cpu
