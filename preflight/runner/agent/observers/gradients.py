"""Finds the weights that an optimizer holds and that never get a gradient."""

from __future__ import annotations

import os
import weakref
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ....records.observations import Gradients
from .. import frames, hooks
from ..channel import send
from ..tensors import weights_of
from .gpu import roles

MOST_NAMES = 3

_CHECKPOINT_FILE = os.path.join("torch", "utils", "checkpoint.py")


def install() -> None:
    """Send an account of the gradients after each step that changes it."""
    observer = GradientObserver()
    last: list[Gradients | None] = [None]

    def on_step(*_: object) -> None:
        gradients = observer.report()
        if gradients != last[0]:
            last[0] = gradients
            send(gradients)

    hooks.step_ends.connect(on_step)


class GradientObserver:
    """Unused weights are common and harmless, so it also notes what the first forward pass does with each."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        # Weights are known by their identity, since torch refuses to swap a tensor that has a weak reference.
        self._fed: set[int] = set()  # they have had a gradient
        self._in_graph: set[int] = set()  # their module was called with gradients on
        self._cut_off: set[int] = set()  # their module was called in a checkpoint that has no backward pass
        self._checkpoint_line: str | None = None
        self._ran_backward = False
        self._known: tuple[object, Gradients] | None = None
        hooks.module_made.connect(roles.remember_module)
        hooks.early_forward.connect(self._on_forward)
        hooks.early_forward_without_gradients.connect(self._on_forward_without_gradients)
        hooks.backward_starts.connect(self._on_backward)
        hooks.optimizer_starts.connect(self._on_optimizer)
        hooks.optimizer_ends.connect(self._on_optimizer)  # a closure makes the gradients during the step

    def _on_forward(self, module: torch.nn.Module, args: object) -> None:
        self._in_graph.update(_own_weights(module))

    def _on_forward_without_gradients(self, module: torch.nn.Module) -> None:
        weights = _own_weights(module)
        if module.training and weights and _is_in_checkpoint_without_backward():
            self._cut_off.update(weights)
            self._checkpoint_line = self._checkpoint_line or _checkpoint_line()

    def _on_backward(self) -> None:
        self._ran_backward = True

    def _on_optimizer(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        for weight in weights_of(optimizer):
            if id(weight) not in self._fed and _has_gradient(weight):
                self._fed.add(id(weight))

    def report(self) -> Gradients:
        """Return the account of all steps so far."""
        held = [weights_of(optimizer) for optimizer in self._optimizers]
        starved = [[weight for weight in weights if self._is_starved(weight)] for weights in held]
        state = (list(map(len, starved)), bool(self._fed), self._ran_backward)
        if not self._known or self._known[0] != state:
            self._known = (state, self._account(held, starved))
        return self._known[1]

    def _is_starved(self, weight: Any) -> bool:
        """A weight without elements is on another rank."""
        return id(weight) not in self._fed and _elements([weight]) > 0

    def _account(self, held: list[list[Any]], starved: list[list[Any]]) -> Gradients:
        count = len({id(weight) for weights in held for weight in weights if weight.requires_grad})
        if not any(held) or (self._fed and not any(starved)):
            return Gradients(count)
        names = roles.weight_names()
        cause, weights = self._cause(held, starved, names)
        shown = [names[id(weight)] for weight in weights if id(weight) in names][:MOST_NAMES]
        line = self._checkpoint_line if cause == "checkpoint" else None
        needs_gradients = self._ran_backward or all(map(_is_torchs, self._optimizers))  # one for evolution needs none
        is_wasted = needs_gradients and not self._fed
        return Gradients(count, len(weights), tuple(shown), cause if needs_gradients else "unused", line, is_wasted)

    def _cause(self, held: list[list[Any]], starved: list[list[Any]], names: dict[int, str]) -> tuple[str, list[Any]]:
        """Return why some weights get no gradient, as `Gradients.cause`, and which."""
        every = [weight for weights in starved for weight in weights]
        if cut_off := [weight for weight in every if id(weight) in self._cut_off]:
            return "checkpoint", cut_off
        if not self._ran_backward and not self._fed:
            return "no backward", every
        optimized = {id(weight) for weights in held for weight in weights}
        others = (weight for model in roles.models() for weight in model.parameters() if id(weight) not in optimized)
        left_out = any(map(_has_gradient, others))
        orphans = [weight for weight in every if id(weight) not in names and id(weight) not in self._in_graph]
        if left_out and (not self._fed or any(weight.dim() > 1 for weight in orphans)):
            return "replaced", orphans or every
        for weights, without in zip(held, starved):
            detached = [weight for weight in without if id(weight) in self._in_graph]
            if 2 * _elements(detached) > _elements(weights):  # less is usually a head whose output is not needed
                return "detached", detached
        return "unused", every


def _own_weights(module: torch.nn.Module) -> list[int]:
    return [id(weight) for weight in module._parameters.values() if weight is not None and weight.requires_grad]


def _has_gradient(weight: Any) -> bool:
    return weight.is_leaf and weight.grad is not None


def _elements(weights: list[Any]) -> int:
    return sum(weight.numel() for weight in weights if weight.requires_grad and not is_lazy(weight))


def _is_torchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _is_in_checkpoint_without_backward() -> bool:
    """Reentrant checkpointing recomputes a block, and so reaches its weights, only if an input needs a gradient."""
    for frame in frames.running_frames():
        if frame.f_code.co_name == "forward" and frame.f_code.co_filename.endswith(_CHECKPOINT_FILE):
            return not any(frame.f_locals["ctx"].needs_input_grad)
    return False


def _checkpoint_line() -> str | None:
    stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames.running_frames()]
    inside = next(at for at, (path, _) in enumerate(stack) if path.endswith(_CHECKPOINT_FILE))
    return frames.user_line(stack[inside:])
