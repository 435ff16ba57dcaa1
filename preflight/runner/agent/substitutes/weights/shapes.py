"""Runs an operator on blank tensors for the shapes of its results alone.

All elements of a blank tensor are taken to be one number, which its results inherit. Only tests are worked out, so
that weights are finite and equal to themselves, and no step is skipped as an overflow.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from ...dispatch import Call
from ...tensors import tensors_in, written_by
from .. import blanks


def skip(call: Call, value: float = 0.5) -> Any:
    """Return blank results, and count all that it would have written. Raises whatever the meta device does."""
    schema, written = call.func._schema, written_by(call)
    is_in_place = schema.name.endswith("_")
    if is_in_place and not schema.returns:
        result = None
    elif is_in_place and len(schema.returns) == 1:
        result = call.args[0]
    else:
        result = _allocate_results(call, written)
    outputs = [*written, *(tensor for tensor in tensors_in(result) if all(tensor is not one for one in written))]
    if outputs and outputs[0].dtype == torch.bool and torch.Tag.pointwise in call.func.tags:
        value = _test(call)
    for at, tensor in enumerate(outputs):
        blanks.write_blank(tensor).value = value
        if at >= len(written) and not blanks.is_large(tensor):
            tensor.fill_(value)
    return result


def _allocate_results(call: Call, written: list[torch.Tensor]) -> Any:
    originals: dict[int, torch.Tensor] = {}

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        meta = _like(tensor, "meta")
        if any(tensor is one for one in written):
            originals[id(meta)] = tensor
        return meta

    def to_ram(meta: torch.Tensor) -> torch.Tensor:
        original = originals.get(id(meta))
        return _like(meta, "cpu") if original is None else original.resize_(meta.shape)

    args, kwargs = _mapped(call.args, to_meta), _mapped(call.kwargs, to_meta)
    if "device" in kwargs:
        kwargs.update(device=torch.device("meta"), pin_memory=None)
    return _mapped(call.func(*args, **kwargs), to_ram)


def _like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _test(call: Call) -> bool:
    def one_element(tensor: torch.Tensor) -> torch.Tensor:
        return torch.full((), value_of(tensor), device="cpu").to(tensor.dtype)

    return bool(call.func(*_mapped(call.args, one_element), **_mapped(call.kwargs, one_element)))


def value_of(tensor: torch.Tensor) -> float:
    """Return the number that each of its elements is taken for."""
    block = blanks.block_of(tensor)
    return block.value if block else 0.5


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: _mapped(part, change) for name, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_mapped(part, change) for part in value)
    if isinstance(value, list):
        return [_mapped(part, change) for part in value]
    return value
