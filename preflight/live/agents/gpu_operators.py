"""Makes fake CPU tensors take the operators that CUDA would pick. Fake CUDA tensors cannot run a backward pass."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable

import torch

aten: Any = torch.ops.aten

MOST_FLASH_HEAD_SIZE = 256

# From AT_FORALL_FP32 and AT_FORALL_FP32_SET_OPT_DTYPE in torch's autocast_mode.h: those that the CPU's list lacks.
FP32_UNDER_AUTOCAST = (
    *("exp", "expm1", "log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "softplus", "logsumexp"),
    *("pow.Tensor_Scalar", "pow.Tensor_Tensor", "layer_norm", "group_norm", "rms_norm", "cosine_similarity"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
)
FP32_RESULT_UNDER_AUTOCAST = ("softmax.int", "log_softmax.int", "cumsum", "sum", "sum.dim_IntList")

_library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]


def follow() -> None:
    """Replace the operators for the rest of this process."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        _library.impl("scaled_dot_product_attention", attention, "AutogradCPU")
        _library.impl("dropout", dropout, "AutogradCPU")
        for name in (*FP32_UNDER_AUTOCAST, *FP32_RESULT_UNDER_AUTOCAST):
            with contextlib.suppress(AttributeError):  # this torch is older than the operator
                _library.impl(name, in_fp32(name), "AutocastCPU")


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Flash attention where it applies, else the memory-efficient kernel, else plain arithmetic."""
    is_grouped = query.dim() == 4 and query.size(1) != key.size(1)
    fits_flash = query.element_size() == 2 and query.size(-1) == value.size(-1) <= MOST_FLASH_HEAD_SIZE
    if query.dim() == 4 and fits_flash and attn_mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype)
    if query.dim() != 4 or is_grouped:
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.size(2))
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout_p, is_causal)[0]


def dropout(tensor: Any, p: float, train: bool) -> Any:
    """CUDA keeps a mask of one byte an element; the CPU keeps one of the tensor's own type."""
    return aten.native_dropout(tensor, p, train)[0] if train and p > 0 else tensor


def in_fp32(name: str) -> Callable[..., Any]:
    """Return a kernel that runs this operator in float32, as CUDA's autocast does."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")

    def is_half(value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)

    def run(*args: Any, **kwargs: Any) -> Any:
        if name not in FP32_RESULT_UNDER_AUTOCAST:
            args = tuple(value.float() if is_half(value) else value for value in args)
        elif is_half(args[0]) and not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            kwargs["dtype"] = torch.float32
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
            return operator(*args, **kwargs)

    return run
