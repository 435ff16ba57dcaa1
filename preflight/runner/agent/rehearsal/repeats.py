"""Noticing an evaluation that has no loader: a loop that calls one model again and again, without gradients.

It may draw its own batches, as in `for _ in range(200): model(get_batch())`, or sample from a diffusion model.
"""

from __future__ import annotations

from collections import Counter
from types import FrameType
from typing import Callable, Hashable

import torch

from .. import frames
from ..tensors import tensors_in
from . import stack
from .evaluations import Evaluation

LEAST_CALLS = 4  # from one line and with the same shapes, before they count as a loop


class Repeats:
    """Follows the calls of models since the last backward pass, or the last batch of a loader."""

    def __init__(self, begin: Callable[[bool], Evaluation | None]) -> None:
        """`begin` is told whether this loop runs for the first time."""
        self.batches: dict[Hashable, int] = {}  # of each loop, by its place in the code
        self._begin = begin
        self._calls: Counter[Hashable] = Counter()  # since the loop's own last call
        self._loop_call: Hashable = None
        self._evaluation: Evaluation | None = None
        self._training_loops: set[int] = set()

    def forget(self) -> None:
        """Start again, as the calls so far belonged to a step or a batch."""
        self._calls.clear()
        self._loop_call = self._evaluation = None

    def on_step(self, running: list[FrameType]) -> None:
        """Note the loops that train. An agent acts in those too, many times between two steps."""
        self._training_loops = _loops_of(running)

    def on_call(self, frame: FrameType) -> None:
        """Take in a frame of `Module.__call__` that is about to run."""
        if torch.is_grad_enabled() or not frame.f_back or _is_nested(frame):
            return
        names = stack.variables(frame)
        if names["self"].training or _loops_of(frames.own_frames()) <= self._training_loops:
            return
        place = (frame.f_back.f_code, frame.f_back.f_lasti)
        shapes = tuple(tensor.shape for tensor in tensors_in([names["args"], names["kwargs"]]))
        call = (id(names["self"]), place, shapes)
        self._calls[call] += 1
        if self._calls[call] >= LEAST_CALLS:
            self._loop_call, self._evaluation = call, self._begin(place not in self.batches)
        if call == self._loop_call and self._evaluation:
            self._calls.clear()
            self._evaluation.go_on()
            self.batches[place] = self._evaluation.batches + LEAST_CALLS - 1


def _loops_of(running: list[FrameType]) -> set[int]:
    return {id(iterator) for frame in running for iterator in stack.loop_iterators(frame)}


def _is_nested(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller and caller.f_code is not frame.f_code:
        caller = caller.f_back
    return caller is not None
