"""Finding the tensors in nested values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Find the tensors in a value, however it nests them."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)


def tensor_bytes(value: object) -> int:
    """Add up the sizes of its dense tensors. A sharded tensor counts its own shard."""
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors_in(value))
    return sum(tensor.numel() * tensor.element_size() for tensor in local if tensor.layout == torch.strided)
