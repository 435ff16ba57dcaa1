"""Fast-forwards transformers' sampling and greedy search, whose tokens are invented anyway.

The first and the last tokens are decoded as usual. In between, only the cache, the ids and the masks grow. The cache
grows in strides, as one jump would lose the fragmentation that decides how much torch reserves.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from .. import hooks
from ..imports import after_import
from .values.doubt import Doubt

DECODED_TOKENS = 2  # at each end
LEAST_SKIPPED_TOKENS = 4
STRIDE_TOKENS, MOST_STRIDES = 16, 256

# Those that `update` grows from nothing but keys and values. A recurrent layer's state has one size.
_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer"),
    *("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)
_KEPT_FOR_EACH_TOKEN = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def install(doubt: Doubt) -> None:
    """Patch transformers. No invented token ends a sequence, so `doubt` hears where a real one could."""

    def patch(module: Any) -> None:
        module.GenerationMixin._sample = _fast_forwarding(module.GenerationMixin._sample, doubt)

    after_import("transformers.generation.utils", patch)


def _fast_forwarding(real: Callable[..., Any], doubt: Doubt) -> Callable[..., Any]:
    @functools.wraps(real)
    def sample(model: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        criteria, config = kwargs.get("stopping_criteria"), kwargs.get("generation_config")
        if not (input_ids.is_cuda and criteria and config and criteria.max_length):
            return real(model, input_ids, *args, **kwargs)
        keeps_each = config.return_dict_in_generate and any(getattr(config, one, 0) for one in _KEPT_FOR_EACH_TOKEN)
        skipped = criteria.max_length - input_ids.shape[1] - 2 * DECODED_TOKENS
        if keeps_each or skipped < LEAST_SKIPPED_TOKENS:
            return real(model, input_ids, *args, **kwargs)
        by_length = [one for one in criteria if hasattr(one, "max_length")]
        if len(by_length) < len(criteria) and (config.min_length or 0) < criteria.max_length:
            doubt.note_longest([criteria.max_length - 1, criteria.max_length, skipped + 2 * DECODED_TOKENS])
        jump = _Jump(model, input_ids.shape[1] + DECODED_TOKENS, skipped)
        kwargs["stopping_criteria"] = type(criteria)([jump, *by_length])
        vars(model)["_update_model_kwargs_for_generation"] = jump.update
        try:
            return real(model, input_ids, *args, **kwargs)
        finally:
            del vars(model)["_update_model_kwargs_for_generation"]

    return sample


class _Jump:
    """A stopping criterion that never stops. It is the one place that is shown the loop's own ids."""

    def __init__(self, model: Any, length: int, skipped: int) -> None:
        self._update = model._update_model_kwargs_for_generation
        self._length, self._skipped = length, skipped
        self._inputs: dict[str, Any] = {}
        self._grown: list[str] = []

    def update(self, outputs: Any, inputs: dict[str, Any], **options: Any) -> dict[str, Any]:
        """Take note of the model's inputs for the next token, and of those that grow with each."""
        before = _lengths(inputs)
        after: dict[str, Any] = self._update(outputs, inputs, **options)
        self._inputs = after
        self._grown = [name for name, length in _lengths(after).items() if length > before.get(name, length)]
        return after

    def __call__(self, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        layers = _cache_layers(self._inputs)
        if layers is not None:
            self._after_token(ids, layers)
        return ids.new_zeros(ids.shape[0], dtype=torch.bool)

    def _after_token(self, ids: torch.Tensor, layers: list[Any]) -> None:
        length = ids.shape[1]
        if length == self._length - 1:
            hooks.token_starts.fire()
        elif length == self._length:
            hooks.token_ends.fire(self._skipped // 2)
            _grow_cache(layers, self._skipped)
            self._grow_inputs()
            ids.set_(_repeat_last(ids, self._skipped))  # type: ignore[call-overload]
            hooks.token_starts.fire()
        elif length == self._length + self._skipped + 1:
            hooks.token_ends.fire(self._skipped - self._skipped // 2)

    def _grow_inputs(self) -> None:
        inputs, count = self._inputs, self._skipped
        for name in self._grown:
            inputs[name] = _repeat_last(inputs[name], count)
            if "position" in name:
                inputs[name][..., -count:] += torch.arange(1, count + 1, device=inputs[name].device)
        if "cache_position" in inputs and "cache_position" not in self._grown:  # transformers 4
            inputs["cache_position"] = inputs["cache_position"] + count


def _lengths(inputs: dict[str, Any]) -> dict[str, int]:
    return {name: one.shape[-1] for name, one in inputs.items() if isinstance(one, torch.Tensor) and one.dim()}


def _repeat_last(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return torch.cat([tensor, tensor[..., -1:].expand(*tensor.shape[:-1], count)], dim=-1)


def _cache_layers(inputs: dict[str, Any]) -> list[Any] | None:
    """Return the layers that hold keys, or None for a cache that we cannot grow."""
    if not inputs.get("use_cache", True):
        return []
    cache = inputs.get("cache", inputs.get("past_key_values"))
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    if not layers or getattr(cache, "offloading", False) or any(type(one).__name__ not in _LAYERS for one in layers):
        return None
    return [layer for layer in layers if getattr(layer, "keys", None) is not None and layer.keys.numel()]


def _grow_cache(layers: list[Any], count: int) -> None:
    stride = max(STRIDE_TOKENS, count // MOST_STRIDES)
    for done in range(0, count, stride):
        for layer in layers:
            _grow_layer(layer, min(stride, count - done))


def _grow_layer(layer: Any, count: int) -> None:
    if hasattr(layer, "sliding_window"):  # once it is full, it only moves
        room = max(layer.sliding_window - layer.cumulative_length, 0)
        layer.cumulative_length += max(count - room, 0)
        count = min(count, room)
    if count:
        layer.update(_more(layer.keys, count), _more(layer.values, count))


def _more(held: torch.Tensor, count: int) -> torch.Tensor:
    """Return the keys or values of so many tokens, in the room of one."""
    *outer, _, width = held.shape
    return held.new_empty((*outer, 1, width)).expand(*outer, count, width)
