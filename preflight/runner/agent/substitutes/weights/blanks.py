"""Which tensors in RAM are blank: they stand for weights, and hold no values."""

from __future__ import annotations

import torch

_ATTRIBUTE = "_preflight_blank"


def is_blank(tensor: torch.Tensor) -> bool:
    """Whether this tensor is in RAM, and its values are not those that a real run would have there."""
    return tensor.is_cpu and tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), _ATTRIBUTE)
