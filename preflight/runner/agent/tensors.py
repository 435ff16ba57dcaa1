"""Finding the tensors in nested values, in an operator's call and in an optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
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


def is_dense(tensor: torch.Tensor) -> bool:
    """Say whether it has one storage, a shape and strides, as a sparse or a nested tensor has not."""
    return tensor.layout == torch.strided and not tensor.is_nested


def is_whole(tensor: torch.Tensor) -> bool:
    """Say whether it covers all of its storage."""
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def weights_of(*optimizers: Any) -> list[Any]:
    """Return the weights that these optimizers hold."""
    return [weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]]


@lru_cache(maxsize=None)
def written_arguments(func: Any) -> tuple[tuple[int, str], ...]:
    """Return the position and the name of each argument that an operator changes."""
    arguments = enumerate(func._schema.arguments)
    return tuple((at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write)


def written_by(call: Any) -> list[torch.Tensor]:
    """Return the tensors that this call of an operator changes."""
    places = written_arguments(call.func)
    return list(tensors_in([call.args[at] if at < len(call.args) else call.kwargs.get(name) for at, name in places]))
