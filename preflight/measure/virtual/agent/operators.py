"""What each operator means for values: read off its schema, or from the few lists here."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Iterator, NamedTuple

import torch

_Key: Any = torch._C.DispatchKey

# Their kernels read the card to learn the size of their result, and would find zeros.
_SHAPED_BY_VALUES = frozenset(
    (
        *("nonzero", "masked_select", "bincount", "repeat_interleave", "nms"),
        *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
    )
)

_INDEXING = frozenset(("index", "index_put", "index_put_", "_index_put_impl_"))

# They change or look at where a tensor lies, and not what it holds.
_WITHOUT_VALUES = frozenset(
    (
        *("_unsafe_view", "_reshape_alias", "unsafe_split", "unsafe_split_with_sizes", "set_", "resize_", "resize_as_"),
        *("record_stream", "is_pinned", "is_set_to", "_has_compatible_shallow_copy_type", "wait_tensor"),
        *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
        "_amp_foreach_non_finite_check_and_unscale_",  # leaves "no overflow", so that GradScaler never skips a step
    )
)

# They do not read the values of their first argument.
_BLIND = frozenset(
    (
        *("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"),
        *("zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
        *("new_zeros", "new_ones", "new_full"),
    )
)

# Worth computing only from true values. From invented ones they take long and give numbers that grow layer by layer.
_HEAVY_PARTS = (
    "mm",
    "conv",
    "attention",
    "batch_norm",
    "layer_norm",
    "group_norm",
    "rnn",
    "linalg",
    "_fft",
    "backward",
)

# Lists of weights, gradients and optimizer state: never worth computing.
_BULK_PREFIXES = ("_foreach_", "_fused_")


class Operator(NamedTuple):
    """The facts about one overload."""

    name: str
    handling: str  # the method of `ValueMode` that runs it
    inner_key: Any  # the dispatch key of a kernel that only calls other operators
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes
    is_blind: bool
    is_heavy: bool
    runs_on_cpu: bool


@lru_cache(maxsize=None)
def describe(func: Any) -> Operator:
    """Work out how this overload is to be handled."""
    namespace, _, name = func._schema.name.partition("::")
    arguments = enumerate(func._schema.arguments)
    inner_key = _inner_key(func, namespace)
    return Operator(
        name=name,
        handling=_handling(func, name, inner_key),
        inner_key=inner_key,
        written=tuple((at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write),
        is_blind=name in _BLIND,
        is_heavy=any(part in name for part in _HEAVY_PARTS),
        runs_on_cpu=namespace == "aten" and not name.startswith(_BULK_PREFIXES) and "cudnn" not in name,
    )


def _handling(func: Any, name: str, inner_key: Any) -> str:
    if name == "lift_fresh":
        return "adopt"
    if name in _WITHOUT_VALUES:
        return "run"
    if inner_key:
        return "enter"
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return "run"
    if name in ("_local_scalar_dense", "equal", "allclose"):
        return "answer"
    if name in _SHAPED_BY_VALUES and "out" not in func._overloadname:
        return "shape"
    return "index" if name in _INDEXING else "follow"


def _inner_key(func: Any, namespace: str) -> Any:
    """Composite operators arrive whole under `inference_mode`. A fake group's collectives are copies."""

    def has_kernel(key: Any) -> bool:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))

    if not torch._C._dispatch_has_kernel(func.name()):
        return None
    if "c10d" in namespace:
        return next(filter(has_kernel, (_Key.CUDA, _Key.CompositeExplicitAutograd)), None)
    if has_kernel(_Key.CompositeImplicitAutograd) and not has_kernel(_Key.CUDA):
        return _Key.CompositeImplicitAutograd
    return None


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    """Find the tensors among an operator's arguments or results."""
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, (list, tuple)):
        for value in values:
            if isinstance(value, (torch.Tensor, list, tuple)):
                yield from tensors_in(value)
