"""What each operator means for values: read off its schema, or from the few lists here."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ... import dispatch
from ...tensors import tensors_in, written_arguments

# Their kernels read the card to learn the size of their result, and would find zeros.
_SHAPED_BY_VALUES = frozenset(
    (
        *("nonzero", "bincount", "repeat_interleave", "nms"),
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

# They set up the output of a kernel that may be launched out of our sight, such as Triton's or an extension's.
_FILLS = frozenset(
    (
        *("zeros", "ones", "full", "fill_", "zero_"),
        *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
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
    "dist",
    "_fft",
    "backward",
)

# Lists of weights, gradients and optimizer state: never worth computing.
_BULK_PREFIXES = ("_foreach_", "_fused_")


class Operator(NamedTuple):
    """The facts about one overload."""

    name: str
    handling: str  # the method of `Values` that runs it
    written: tuple[tuple[int, str], ...]  # the position and name of each argument that it changes
    is_blind: bool
    is_heavy: bool
    is_fill: bool
    is_random: bool
    runs_on_cpu: bool


class Call:
    """An operator with its arguments, and what they mean for values."""

    __slots__ = ("args", "func", "kwargs", "operator")

    def __init__(self, call: dispatch.Call, operator: Operator) -> None:
        self.func, self.args, self.kwargs = call
        self.operator = operator

    def inputs(self) -> list[torch.Tensor]:
        """Return the tensors whose values it reads, on the card or not."""
        found = list(tensors_in(self.args[1:] if self.operator.is_blind else self.args))
        if self.kwargs:
            outs = [name for _, name in self.operator.written]
            found += tensors_in([value for name, value in self.kwargs.items() if name not in outs])
        return found

    def run(self) -> Any:
        """Run it on the virtual GPU."""
        return self.func(*self.args, **self.kwargs)


@lru_cache(maxsize=None)
def describe(func: Any) -> Operator:
    """Work out how this overload is to be handled."""
    namespace, _, name = func._schema.name.partition("::")
    return Operator(
        name=name,
        handling=_handling(func, name),
        written=written_arguments(func),
        is_blind=name in _BLIND,
        is_heavy=any(part in name for part in _HEAVY_PARTS),
        is_fill=name in _FILLS,
        is_random=torch.Tag.nondeterministic_seeded in func.tags,
        runs_on_cpu=namespace == "aten" and not name.startswith(_BULK_PREFIXES) and "cudnn" not in name,
    )


def _handling(func: Any, name: str) -> str:
    if name == "lift_fresh":
        return "adopt"
    if name in _WITHOUT_VALUES or func.is_view or torch.Tag.inplace_view in func.tags:
        return "run"
    if name in ("_local_scalar_dense", "equal", "allclose"):
        return "answer"
    if name in _SHAPED_BY_VALUES and "out" not in func._overloadname:
        return "shape"
    if name == "masked_select" and "out" not in func._overloadname:
        return "select"
    return "index" if name in _INDEXING else "follow"
