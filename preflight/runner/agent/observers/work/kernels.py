"""What an operator asks of any card: which kind of kernel, how much arithmetic, and which tensors it moves."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any, Callable, List, NamedTuple, Sequence

import torch

from ...dispatch import Call
from ...tensors import is_dense, tensors_in, written_by

ALIGNMENT = 16  # bytes in a row of a matrix, without which cuBLAS takes a slower kernel
ATTENTION_BACKWARD = 2.5  # five products, against the forward pass's two


class Launch(NamedTuple):
    """One kernel. The fields are those of `Kernels`, which adds them up."""

    kind: str
    tensors: Sequence[torch.Tensor]  # each once for every pass over it
    operations: float = 0
    arithmetic: str = ""
    name: str = ""


Rule = Callable[[Call, List[torch.Tensor]], Sequence[Launch]]


def launches_of(call: Call, result: Any) -> Sequence[Launch]:
    """Return the kernels of an operator that has run. A view has none."""
    rule = _rule(call.func)
    if rule is None:
        return ()
    outputs = list(tensors_in(result))
    if not outputs or _is_out_variant(call.func):
        outputs = written_by(call)
    return rule(call, outputs)


def elements(tensor: torch.Tensor) -> int:
    """Count the numbers that it really holds: a broadcast one holds fewer than it shows."""
    if not is_dense(tensor):
        return 0
    if tensor.is_contiguous():
        return tensor.numel()
    return math.prod(size for size, stride in zip(tensor.shape, tensor.stride()) if stride)


@lru_cache(maxsize=None)
def _is_out_variant(func: Any) -> bool:
    return any(argument.is_out for argument in func._schema.arguments)


@lru_cache(maxsize=None)
def _names(func: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in func._schema.arguments)


def _named(call: Call) -> dict[str, Any]:
    return {**dict(zip(_names(call.func), call.args)), **call.kwargs}


def inputs_of(call: Call) -> list[torch.Tensor]:
    """Return the tensors that it was given, but for those of `out=`."""
    return list(tensors_in((call.args, [value for name, value in call.kwargs.items() if name != "out"])))


def _arithmetic(tensor: torch.Tensor, allows_tf32: bool) -> str:
    if tensor.dtype == torch.float32 and allows_tf32:
        return "tf32"
    return {1: "8-bit", 2: "16-bit", 4: "fp32"}.get(tensor.element_size(), "fp64")


def _allows_tf32(backend: Any, old_switch: Any) -> bool:
    """From 2.9 on, torch refuses to read the old switch once the script has set the new one."""
    if hasattr(backend, "fp32_precision"):
        return bool(backend.fp32_precision == "tf32")
    return bool(old_switch.allow_tf32)


def _product(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    inputs = inputs_of(call)
    has_addend = "add" in call.func.__name__
    left, right = inputs[1:3] if has_addend else inputs[:2]
    output = outputs[0]
    arithmetic = _arithmetic(left, _allows_tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul))
    rows = [max(matrix.stride()[-2:]) * matrix.element_size() for matrix in (left, right, output) if matrix.dim() > 1]
    is_unaligned = arithmetic == "16-bit" and right.dtype == left.dtype and any(row % ALIGNMENT for row in rows)
    kind = "unaligned product" if is_unaligned else "product"
    return [Launch(kind, [*inputs, output], 2 * left.numel() * output.shape[-1], arithmetic)]


def _convolution(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """The backward pass is one more convolution for the input's gradient, and one for the weight's."""
    named = _named(call)
    image, weight = named["input"], named["weight"]
    output = named["grad_output"] if "grad_output" in named else outputs[0]
    operations = 2 * (image if named["transposed"] else output).numel() * weight.shape[1:].numel()
    if named["groups"] > 1 and weight.shape[1] == 1:
        kind = "depthwise convolution"
    elif image.stride(1) == 1 or weight.stride(1) == 1 < weight.stride(-1):
        kind = "convolution"
    else:
        kind = "planar convolution"
    cudnn = torch.backends.cudnn
    arithmetic = _arithmetic(image, _allows_tf32(getattr(cudnn, "conv", None), cudnn))
    launch = Launch(kind, [image, weight, output], operations, arithmetic)
    for_input, for_weight, for_bias = named.get("output_mask", (True, False, False))
    launches = [launch] * (for_input + for_weight)
    if for_bias:
        launches.append(Launch("strided", [output], output.numel()))
    elif named.get("bias") is not None:  # torch adds it in a kernel of its own
        launches.append(Launch("strided", [output, output], output.numel()))
    return launches


def _attention(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """torch's fused attention, and FlashAttention's own operators."""
    named, name = _named(call), call.func.__name__

    def argument(*spellings: str) -> Any:
        return next((named[spelling] for spelling in spellings if named.get(spelling) is not None), None)

    query, key = argument("query", "q"), argument("key", "k")
    starts = argument("cum_seq_k", "cu_seqlens_k", "cu_seq_k")
    if query is None or key is None:
        return _unknown(call, outputs)
    if "scaled_dot_product" in name:
        length = key.shape[-2]
    elif starts is not None and starts.numel() > 1:  # packed sequences
        length = key.shape[:-2].numel() / (starts.numel() - 1)
    else:
        length = key.shape[-3]
    if argument("is_causal", "causal", "custom_mask_type"):
        length /= 2
    window = argument("window_size_left") or -1
    operations = 4 * query.numel() * (min(length, window) if window > 0 else length)
    if "backward" in name:
        operations *= ATTENTION_BACKWARD
    kind = next((f"{word} attention" for word in ("cudnn", "efficient") if word in name), "flash attention")
    tensors = [tensor for tensor in (*inputs_of(call), *outputs) if tensor.is_cuda]
    return [Launch(kind, tensors, operations, _arithmetic(query, allows_tf32=False))]


def _recurrence(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """Each time step of each layer is a product with that layer's weights."""
    named = _named(call)
    sequence, weights = named["input"], named["weight"]
    steps = len(named["batch_sizes"]) or sequence.shape[1 if named["batch_first"] else 0]
    rows = sequence.shape[:-1].numel() / steps
    launches = []
    for weight in weights:
        if weight.dim() == 2:
            arithmetic = _arithmetic(weight, allows_tf32=True)
            launches += [Launch("product", [weight], 2 * rows * weight.numel(), arithmetic)] * steps
    return launches * (2 if "backward" in call.func.__name__ else 1)


def _elementwise(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """torch reads whole vectors at a time only where all tensors are of one type and lie alike."""
    inputs = inputs_of(call)
    if call.func._schema.name == "aten::copy_":  # it does not read what it overwrites
        inputs = inputs[1:]
    tensors = [tensor for tensor in (*inputs, *outputs) if tensor.dim()]
    if not tensors:
        return [Launch("stream", [])]
    if len({tensor.is_cuda for tensor in tensors}) > 1:
        return [Launch("transfer", tensors[-1:])]
    largest = max(tensors, key=torch.Tensor.numel)
    numbers = [tensor for tensor in tensors if tensor.dtype != torch.bool]
    is_alike = all(_layout(tensor) == _layout(largest) for tensor in tensors)
    if is_alike and len({tensor.dtype for tensor in numbers}) < 2 and _has_no_gaps(largest):
        return [Launch("stream", tensors)]
    return [Launch("strided", tensors, largest.numel())]


def _layout(tensor: torch.Tensor) -> Any:
    if not is_dense(tensor) or tensor.is_contiguous():
        return tensor.numel()
    return [(size, stride) for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def _has_no_gaps(tensor: torch.Tensor) -> bool:
    if not is_dense(tensor) or tensor.is_contiguous():
        return True
    return 1 + sum((size - 1) * stride for size, stride in _layout(tensor)) == tensor.numel()


def _stream(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    return [Launch("stream", [*inputs_of(call), *outputs])]


def _sort(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """A radix sort reads and writes its keys and their positions once for each byte of a key."""
    return [Launch("stream", outputs * 2)] * outputs[0].element_size()


def _rows(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """Norms and softmax. A norm's backward pass reads its inputs again for the weight's gradient."""
    inputs = inputs_of(call)
    if "norm_backward" in call.func.__name__:
        inputs *= 2
    return [Launch("rows", [*inputs, *outputs], inputs[0].numel())]


def _batch_norm(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """It reads its inputs once for the statistics and once to apply them."""
    inputs = inputs_of(call)
    kind = "batch norm" if inputs[0].stride(1) == 1 else "planar batch norm"
    passes = 2 if _named(call).get("training", True) else 1
    return [Launch(kind, [*inputs * passes, *outputs[:1]], inputs[0].numel())]


def _window(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """Pooling and resampling, in which each thread works out which neighbours it reads."""
    return [Launch("window", [*inputs_of(call), *outputs], outputs[0].numel())]


def _gather(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """It reads no more of its source than it writes."""
    return [Launch("strided", [outputs[0], outputs[0]], outputs[0].numel())]


def _scatter(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    """It touches no more of its target than it is given values for."""
    values = inputs_of(call)[-1]
    return [Launch("strided", [values] * 3, values.numel())]


def _fill(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    return [Launch("stream", outputs)]


def _unknown(call: Call, outputs: list[torch.Tensor]) -> Sequence[Launch]:
    return [Launch("unknown", [*inputs_of(call), *outputs], name=call.func._schema.name.replace("aten::", ""))]


# The first pattern that matches the operator's whole name decides. None is an operator that launches nothing.
_RULES: tuple[tuple[str, Rule | None], ...] = (
    (r"(prim|profiler|_c10d_functional|inductor)::.*", None),
    (r"aten::(.*empty.*|_unsafe_view|_reshape_alias|unsafe_split.*|set_|resize_.*|record_stream|is_.*)", None),
    (r"aten::(_local_scalar_dense|_has_compatible.*|_use_cudnn.*|_fused_sdp_choice|sym_.*|_assert.*)", None),
    (r"aten::(b?mm|b?addb?mm_?|_addmm_activation|_int_mm|_(scaled_)?(grouped_)?mm(_v2)?)", _product),
    (r"bitsandbytes::(gem[mv]_4bit|int8_linear_matmul|int8_(mixed_)?scaled_mm)", _product),
    (r"aten::convolution(_backward)?", _convolution),
    (r".*(attention|flash_attn|varlen_attn).*", _attention),
    (r"aten::_cudnn_rnn(_backward)?", _recurrence),
    (r"aten::(cudnn|native|_native)_batch_norm.*", _batch_norm),
    (r"aten::.*(softmax|(layer|group|rms)_norm).*", _rows),
    (r"aten::.*(pool|upsample|grid_sampler|im2col|col2im).*", _window),
    (r"aten::(embedding|index|index_select|gather|take|nll_loss(2d)?_forward)", _gather),
    (r"aten::(_?index_(put|put_impl|add|copy)_|scatter(_add|_reduce)?_)", _scatter),
    (r"aten::(.*_like|new_.*|(fill|zero|normal|uniform|bernoulli|_foreach_zero)_|nll_loss(2d)?_backward)", _fill),
    (r"aten::(_foreach_|_fused_|_amp_|cat).*|bitsandbytes::.*", _stream),
    (r"aten::sort", _sort),
    (r"aten::(_?linalg_(?!vector_norm).*|_fft_.*|.*ctc_loss.*|_cdist.*|.*conv(?!ert).*|.*sparse.*)", _unknown),
    (r"aten::.*", _elementwise),
)


@lru_cache(maxsize=None)
def _rule(func: Any) -> Rule | None:
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return None
    for pattern, rule in _RULES:
        if re.fullmatch(pattern, func._schema.name):
            return rule
    return _unknown
