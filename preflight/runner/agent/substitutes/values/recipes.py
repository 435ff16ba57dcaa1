"""Computes operators on the CPU: at once, or only when something reads their result.

Most large values are never read. So an operator on true values is only recorded, as the recipe of its outputs' shadows.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from math import sqrt
from typing import Any, Iterator

import torch

from ...tensors import is_whole, tensors_in
from . import shadows
from .operators import Call
from .shadows import ASSUMED, Layout, Shadow

# Work is counted in elements that are read or written, of which the CPU does some hundred million in a second.
LITTLE_WORK = 2**15  # no more than it takes to record it
MOST_WORK = 2**29  # of the longest chain of recipes that leads to a value
PRODUCTS_PER_ELEMENT = 16

# The CPU time for values that are not small.
STEP_SECONDS, RUN_SECONDS = 3.0, 20.0

_LARGEST_NUMBER = 1e4  # in place of infinity; half precision holds it
_REFUSALS = (RuntimeError, IndexError, TypeError, ValueError)  # the CPU has no such kernel, or refuses the values


class _Operand:
    """A tensor's values as they were when an operator read them."""

    def __init__(self, shadow: Shadow, layout: Layout) -> None:
        self.shadow, self.layout = shadow, layout
        shadow.readers += 1

    def __del__(self) -> None:
        self.shadow.readers -= 1


class _Target:
    """An argument that the operator changes. `before` is None where it need not be known, or is not."""

    def __init__(self, tensor: torch.Tensor, is_read: bool) -> None:
        self.layout, self.size = Layout.of(tensor), tensor.untyped_storage().nbytes()
        shadow = shadows.shadow_of(tensor) if is_read or not is_whole(tensor) else None
        self.before = _Operand(shadow, self.layout) if shadow else None
        self.invented = shadows.invent(tensor) if is_read and not shadow else None
        self.storage: Any = None

    def on_cpu(self) -> torch.Tensor:
        """Return the tensor for the operator to change. The old bytes are copied only if a recipe still needs them."""
        if not self.before:
            self.storage = shadows.zeros(self.size)
        elif self.before.shadow.readers == 1:
            self.storage = self.before.shadow.storage
        else:
            self.storage = self.before.shadow.storage.clone()
        tensor = shadows.view(self.storage, self.layout)
        return tensor if self.invented is None else tensor.copy_(self.invented)


class Recipe:
    """An operator, with all that is needed to run it on the CPU. It keeps no tensor of the card's alive."""

    def __init__(self, call: Call, outputs: list[torch.Tensor], trust: int, is_deferred: bool) -> None:
        self._func, self._is_deferred = call.func, is_deferred
        self._operands: list[_Operand] = []
        self.targets: list[_Target] = []
        self.work = 0
        self.is_large = False
        written = outputs if call.operator.written else []
        self._args = [self._capture(value, call, written, at) for at, value in enumerate(call.args)]
        self._kwargs = {name: self._capture(value, call, written, None) for name, value in call.kwargs.items()}
        # torch.utils.checkpoint restores the CPU's generator, so a recomputed pass draws the same seed.
        self._seed = int(torch.randint(2**62, (), device="cpu")) if is_deferred and call.operator.is_random else None
        self._outputs = []
        for tensor in outputs:
            shadow = shadows.attach(tensor, trust)
            shadow.recipe = self
            self._outputs.append((weakref.ref(shadow), Layout.of(tensor)))

    def _capture(self, value: Any, call: Call, written: list[torch.Tensor], at: int | None) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._capture(part, call, written, at) for part in value]
        if not isinstance(value, torch.Tensor):
            return plain_on_cpu(value)
        if any(value is tensor for tensor in written) and (at == 0 or not self.targets or at is None):
            target = _Target(value, is_read=at is not None and not call.operator.is_blind)
            self.targets.append(target)
            self._operands += [target.before] if target.before else []
            return target
        if at == 0 and call.operator.is_blind:
            return Layout.of(value)
        if value.is_cuda:
            shadow = shadows.shadow_of(value)
            if not shadow or (shadow.storage is None and not self._is_deferred):
                return shadows.invent(value)
        elif self._is_deferred:  # the script may change it, and a loader's shared memory must be freed
            value = value.detach().clone()
            shadow = Shadow(value.untyped_storage().nbytes(), shadows.TRUE)
            shadow.hold(value.untyped_storage(), value.dtype)
        else:
            return value
        self._operands.append(_Operand(shadow, Layout.of(value)))
        return self._operands[-1]

    def needs(self) -> list[Shadow]:
        """Return the shadows that it reads."""
        return [operand.shadow for operand in self._operands]

    def follow(self) -> None:
        """Fill its outputs, whose inputs must be filled. They are lost if the CPU refuses."""
        outputs = [(reference(), layout) for reference, layout in self._outputs]
        with contextlib.suppress(*_REFUSALS):
            results = self._run()
            for at, ((shadow, layout), result) in enumerate(zip(outputs, results)):
                if shadow:
                    self._fill(shadow, layout, result, self.targets[at] if self.targets else None)
        for shadow, _ in outputs:
            if shadow:
                shadow.recipe = None

    def _run(self) -> list[torch.Tensor]:
        args, kwargs = _operands_on_cpu(self._args), {key: _operands_on_cpu(one) for key, one in self._kwargs.items()}
        with _seeded(self._seed):
            result = self._func(*args, **kwargs)
        return [shadows.view(one.storage, one.layout) for one in self.targets] or list(tensors_in(result))

    def _fill(self, shadow: Shadow, layout: Layout, result: torch.Tensor, target: _Target | None) -> None:
        if shadow.trust < ASSUMED and result.is_floating_point():
            result.nan_to_num_(0.5, _LARGEST_NUMBER, -_LARGEST_NUMBER)
        if target:
            shadow.hold(target.storage, layout.dtype)
        else:
            shadow.take(result, layout)

    def has_room(self) -> bool:
        """Whether its outputs may be held."""
        outputs = ((reference(), layout) for reference, layout in self._outputs)
        return all(shadows.has_room(shadow.size, layout.dtype) for shadow, layout in outputs if shadow)


def plain_on_cpu(value: Any) -> Any:
    """Return what the CPU takes in place of an argument that is no tensor."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


def _operands_on_cpu(value: Any) -> Any:
    if isinstance(value, _Operand):
        return shadows.view(value.shadow.storage, value.layout)
    if isinstance(value, _Target):
        return value.on_cpu()
    if isinstance(value, Layout):  # only its shape is looked at
        return torch.empty((), dtype=value.dtype, device="cpu").expand(value.shape)
    return [_operands_on_cpu(part) for part in value] if isinstance(value, list) else value


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    if seed is None:
        yield
        return
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


class Recipes:
    """Records operators, and follows the recipes within a budget of time."""

    def __init__(self) -> None:
        self._step_seconds = self._run_seconds = 0.0
        self._recent: list[weakref.ref[Any]] = []  # the storages that were given a recipe since `tidy` last ran
        self._older: list[weakref.ref[Any]] = []

    @property
    def is_spent(self) -> bool:
        """Whether the run has used up its time for large values."""
        return self._run_seconds > RUN_SECONDS

    def record(self, call: Call, inputs: list[torch.Tensor], outputs: list[torch.Tensor], trust: int) -> bool:
        """Give the outputs the values that follow from these true inputs. Returns False if that is too much work."""
        read = [*inputs, *(tensor for tensor in outputs if call.operator.written and not is_whole(tensor))]
        waiting = [shadow for shadow in map(shadows.shadow_of, read) if shadow and shadow.storage is None]
        if not all(shadow.recipe for shadow in waiting):
            return False
        work = _work(call, inputs, outputs)
        is_large = not all(map(shadows.is_small, outputs))
        if work <= LITTLE_WORK and not (waiting or is_large):
            Recipe(call, outputs, trust, is_deferred=False).follow()
            return True
        work += max((shadow.recipe.work for shadow in waiting), default=0)
        if work > MOST_WORK:
            return False
        recipe = Recipe(call, outputs, trust, is_deferred=True)
        recipe.work, recipe.is_large = work, is_large or not all(map(shadows.is_small, inputs))
        if recipe.needs():
            self._recent += [weakref.ref(tensor.untyped_storage()) for tensor in outputs]
        return True

    def compute(self, tensor: torch.Tensor) -> int:
        """Follow the recipe of a tensor on the card, or forget it if that fails. Returns the trust in its values."""
        self._compute(tensor.untyped_storage())
        return shadows.trust_in(tensor)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Count this block as work on large values."""
        start = time.thread_time()
        try:
            yield
        finally:
            seconds = time.thread_time() - start
            self._step_seconds += seconds
            self._run_seconds += seconds

    def _compute(self, storage: Any) -> None:
        shadow = shadows.shadow_in(storage)
        if not shadow or shadow.storage is not None:
            return
        pending = [shadow]  # a loop, as a chain may be thousands of recipes long
        while pending and self._advance(pending):
            pass
        if shadow.storage is None:
            shadows.forget_storage(storage)

    def _advance(self, pending: list[Shadow]) -> bool:
        """Fill the last of these shadows, or add those that it waits for. Returns False if it cannot be filled."""
        if pending[-1].storage is not None:
            pending.pop()
            return True
        recipe: Recipe | None = pending[-1].recipe
        if recipe is None:
            return False
        if waiting := [shadow for shadow in recipe.needs() if shadow.storage is None]:
            pending += waiting
        elif not recipe.is_large:
            recipe.follow()
        elif self._step_seconds > STEP_SECONDS or self.is_spent or not recipe.has_room():
            return False
        else:
            with self.timed():
                recipe.follow()
        return True

    def tidy(self, *_: object) -> None:
        """Between batches, follow the recipes of totals and buffers, which would otherwise keep every batch in RAM."""
        self._step_seconds = 0.0
        older, self._older, self._recent = self._older, self._recent, []
        for storage in (reference() for reference in older):
            shadow = shadows.shadow_in(storage) if storage is not None else None
            if shadow and shadow.recipe and (shadow.recipe.targets or shadow.size <= shadows.NUMBERS.each):
                with torch._C._DisableTorchDispatch():
                    self._compute(storage)


def _work(call: Call, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    sizes = [tensor.numel() for tensor in inputs]
    work = sum(sizes) + sum(tensor.numel() for tensor in outputs)
    if call.operator.is_heavy and len(sizes) > 1:  # this is the number of products, for two matrices
        second, first = sorted(sizes)[-2:]
        work += round(sqrt(first * second * outputs[0].numel()) / PRODUCTS_PER_ELEMENT)
    return work
