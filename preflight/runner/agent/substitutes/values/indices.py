"""Finds the labels and indices at which a real kernel would stop the job with a device-side assertion."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple

import torch

from .....records.observations import BadIndex
from ... import frames
from ...tensors import is_dense
from ..blanks import is_blank
from . import shadows
from .doubt import Doubt
from .operators import Call
from .recipes import Recipes


class Range(NamedTuple):
    """The values that an operator accepts in one of its arguments."""

    tensor: Any
    kind: str  # as `BadIndex` has it
    least: int
    most: int
    ignored: int | None = None


def _labels(scores: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Iterator[Range]:
    yield Range(target, "label", 0, scores.shape[min(scores.dim() - 1, 1)] - 1, ignored)


def _probabilities(scores: Any, target: Any, *_: Any) -> Iterator[Range]:
    yield Range(target, "probability", 0, 1)


def _rows(table: Any, ids: Any, *_: Any) -> Iterator[Range]:
    yield Range(ids, "id", 0, table.shape[0] - 1)


def _along(tensor: Any, dim: int, index: Any, *_: Any) -> Iterator[Range]:
    yield Range(index, "index", 0, (tensor.shape[dim] if tensor.dim() else 1) - 1)


def _flat(tensor: Any, index: Any, *_: Any) -> Iterator[Range]:
    yield Range(index, "index", -tensor.numel(), tensor.numel() - 1)


def _subscripts(tensor: Any, indices: list[Any], *_: Any) -> Iterator[Range]:
    dim = 0
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            dim += index.dim()
            continue
        if index is not None and dim < tensor.dim():
            yield Range(index, "index", -tensor.shape[dim], tensor.shape[dim] - 1)
        dim += 1


_ALONG = ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_reduce")

# By operator: a function of its positional arguments. `one_hot` and `cross_entropy` are made of these.
RANGES: dict[str, Callable[..., Iterator[Range]]] = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _labels),
    "binary_cross_entropy": _probabilities,
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only"), _rows),
    **dict.fromkeys(("gather", "index_select", *_ALONG, *(f"{name}_" for name in _ALONG)), _along),
    "take": _flat,
    **dict.fromkeys(("index", "index_put", "index_put_", "_index_put_impl_"), _subscripts),
}


class IndexChecker:
    """Looks at the true values that pass through these operators, until one is out of range for certain."""

    def __init__(self, recipes: Recipes, doubt: Doubt) -> None:
        self._recipes, self._doubt = recipes, doubt
        self.found: BadIndex | None = None

    def check(self, call: Call) -> None:
        """Check an operator that is about to run. The backward pass uses only indices that the forward pass has."""
        if (self.found and self.found.is_certain) or torch._C._current_graph_task_id() != -1:
            return
        if not call.args[0].is_cuda or not call.args[0].numel() or call.args[0].is_nested:
            return
        for allowed in RANGES[call.operator.name](*call.args):
            value = self._outlier(allowed)
            if value is not None and (not self.found or not self._doubt.may_have_set_an_index):
                is_certain = not self._doubt.may_have_set_an_index
                size = allowed.most + 1
                self.found = BadIndex(allowed.kind, value, size, call.operator.name, frames.running_line(), is_certain)

    def _outlier(self, allowed: Range) -> float | None:
        values = allowed.tensor
        if not is_dense(values) or not values.numel():
            return None
        if is_blank(values):
            return None
        if values.is_cuda:
            if shadows.trust_in(values) < shadows.TRUE or self._recipes.compute(values) < shadows.TRUE:
                return None
            values = shadows.read(values)
        values = values[tuple(slice(None) if stride else slice(1) for stride in values.stride())]  # without repeats
        if allowed.ignored is not None:
            values = values.long().masked_fill(values == allowed.ignored, 0)
        least, most = (one.item() for one in torch.aminmax(values))
        if most > allowed.most:
            return float(most)
        return float(least) if least < allowed.least else None
