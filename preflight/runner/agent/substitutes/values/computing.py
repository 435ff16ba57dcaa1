"""Follows every operator, and computes on the CPU the small values that a script may turn into shapes or branches.

The operator itself always runs on the virtual GPU too, so that it allocates what it would on a real one.
"""

from __future__ import annotations

from typing import Any, Callable

import torch

from ... import dispatch
from ...tensors import tensors_in
from .. import library
from . import assertions, shadows
from .operators import Operator, describe

_MASKS = (torch.bool, torch.uint8)
_LARGE = 1e4  # in place of infinity; half precision holds it

_C: Any = torch._C


class Call:
    """An operator with its arguments, and what they mean for values."""

    def __init__(self, call: dispatch.Call, operator: Operator, runner: dispatch.Runner = dispatch.Call.run) -> None:
        self.func, self.args, self.kwargs = call
        self.operator, self._runner = operator, runner

    def run(self) -> Any:
        """Run it as it was asked for."""
        return self._runner(dispatch.Call(self.func, self.args, self.kwargs))

    def inputs(self) -> list[torch.Tensor]:
        """Return the tensors on the card whose values it reads."""
        args = self.args[1:] if self.operator.is_blind else self.args
        outs = [name for _, name in self.operator.written]
        named = [value for name, value in self.kwargs.items() if name not in outs]
        return [tensor for tensor in tensors_in((args, named)) if tensor.is_cuda]

    def written(self) -> list[torch.Tensor]:
        """Return the arguments that it changes."""
        found = [self.args[at] if at < len(self.args) else self.kwargs.get(name) for at, name in self.operator.written]
        return list(tensors_in(found))

    def on_cpu(self) -> Call:
        """Return the same call with each tensor's values in its place."""
        kwargs = {name: _to_cpu(value) for name, value in self.kwargs.items()}
        if not self.operator.is_blind or not self.args[0].is_cuda:
            return Call(dispatch.Call(self.func, _to_cpu(self.args), kwargs), self.operator)
        unread = torch.empty_like(self.args[0], device="cpu")
        return Call(dispatch.Call(self.func, [unread, *_to_cpu(self.args[1:])], kwargs), self.operator)


def _to_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return shadows.read(value) if value.is_cuda else value
    if isinstance(value, (list, tuple)):
        return [_to_cpu(part) for part in value]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return None if isinstance(value, torch.Generator) else value


class Values:
    """Gives the virtual GPU values. Each public method is one way of handling an operator; see `describe`."""

    def __init__(self, runner: dispatch.Runner, notify: Callable[[str], None]) -> None:
        """`notify` hears of each invented "number", "test" (a truth value) and "shape"."""
        self._runner, self._notify = runner, notify

    def __call__(self, call: dispatch.Call) -> Any:
        operator = describe(call.func)
        return getattr(self, operator.handling)(Call(call, operator, self._runner))

    def run(self, call: Call) -> Any:
        """It has no bearing on values."""
        return call.run()

    def adopt(self, call: Call) -> Any:
        """Take the values of a `torch.tensor(...)`, which were uploaded out of our sight."""
        tensor = call.run()
        if tensor.is_cuda and shadows.is_small(tensor):
            uploaded = torch.empty_like(tensor, device="cpu")
            if library.take_upload(uploaded.data_ptr(), tensor.data_ptr(), tensor.numel() * tensor.element_size()):
                shadows.write(tensor, uploaded, are_true=True)
        return tensor

    def answer(self, call: Call) -> Any:
        """Give Python a number. Invented tensors pass assertions and are equal, so that a self-test passes."""
        inputs = call.inputs()
        if all(map(shadows.is_true, inputs)):
            return call.on_cpu().run()
        passing = assertions.answer_that_passes()
        is_test = len(inputs) > 1 or inputs[0].dtype == torch.bool
        if passing is not None and is_test:
            return passing
        self._notify("test" if is_test else "number")
        if len(inputs) == 1:
            return call.on_cpu().run()
        return call.operator.name == "allclose" or inputs[0].shape == inputs[1].shape

    def shape(self, call: Call) -> Any:
        """Find the size of the result on the CPU, and allocate that."""
        inputs = call.inputs()
        if not inputs or not _are_dense(inputs):
            return call.run()
        are_true = all(map(shadows.is_true, inputs))
        if not are_true:
            self._notify("shape")
        first = inputs[0]
        if call.operator.name in ("nonzero", "masked_select") and not shadows.is_small(inputs[-1]):
            if call.operator.name == "nonzero":
                return first.new_empty((first.numel(), first.dim()), dtype=torch.int64)
            return first.new_empty(max(tensor.numel() for tensor in inputs))
        result = call.on_cpu().run()
        placed = [torch.empty_like(part, device=first.device) for part in tensors_in(result)]
        for on_card, on_cpu in zip(placed, tensors_in(result)):
            shadows.write(on_card, on_cpu, are_true)
        return placed[0] if isinstance(result, torch.Tensor) else tuple(placed)

    def index(self, call: Call) -> Any:
        """Turn masks into positions, as the kernel would without values."""
        tensor, indices, *rest = call.args
        is_fill = bool(rest) and rest[0].numel() == 1 and len(indices) == 1 and not any(rest[1:2])
        if tensor.is_cuda and not is_fill:
            with dispatch.following():
                call.args = (tensor, [part for index in indices for part in _positions(index)], *rest)
        return self.follow(call)

    def follow(self, call: Call) -> Any:
        """Run it, and then keep its values if they are small, or else mark them as unknown."""
        result = call.run()
        written = call.written() if call.operator.written else []
        outputs = written or list(tensors_in(result))
        if not outputs or not _are_dense(outputs):
            return result
        if not outputs[0].is_cuda:
            self._download(call, outputs[0])
        elif not (call.operator.runs_on_cpu and all(map(_can_keep, outputs)) and _compute(call, outputs)):
            for tensor in written:
                shadows.forget(tensor)
        return result

    def _download(self, call: Call, target: torch.Tensor) -> None:
        if call.operator.name not in ("copy_", "_to_copy") or not target.is_cpu:
            return
        for source in call.inputs():
            if not shadows.shadow_of(source) and source.numel() * source.element_size() > shadows.NUMBERS.each:
                continue  # weights on their way to a file; the library has written zeros
            target.copy_(shadows.read(source))
            if not shadows.is_true(source):
                self._notify("number")


def _are_dense(tensors: list[torch.Tensor]) -> bool:
    return all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)


def _can_keep(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and shadows.is_small(tensor)


def _positions(index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    if index is None or not index.is_cuda or index.dtype not in _MASKS or not index.dim():
        return (index,)
    return index.nonzero().unbind(1)


def _compute(call: Call, outputs: list[torch.Tensor]) -> bool:
    """Work out the outputs' values on the CPU. Returns whether that was possible and worth it."""
    inputs = call.inputs()
    if not _are_dense(inputs):
        return False
    unknown = [tensor for tensor in inputs if tensor.numel() and not shadows.shadow_of(tensor)]
    if unknown and call.operator.name in ("any", "all"):  # nothing is wrong with a tensor that nobody has seen
        shadows.write(outputs[0], call.operator.name == "all", are_true=False)
        return True
    are_true = all(map(shadows.is_true, inputs))
    if not are_true and not _is_worth_inventing(call, unknown, outputs):
        return False
    try:
        on_cpu = call.on_cpu()
        result = on_cpu.run()
        for output, computed in zip(outputs, on_cpu.written() or tensors_in(result)):
            if not are_true and computed.is_floating_point():
                computed = computed.nan_to_num(0.5, _LARGE, -_LARGE)
            shadows.write(output, computed, are_true)
    except (RuntimeError, IndexError, TypeError, ValueError):  # the CPU has no such kernel, or refuses invented values
        return False
    return True


def _is_worth_inventing(call: Call, unknown: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    if call.operator.is_heavy or any(not tensor.is_floating_point() for tensor in unknown):
        return False
    if not all(tensor.is_floating_point() for tensor in outputs):
        return all(tensor.numel() <= shadows.MOST_INVENTED_ELEMENTS for tensor in unknown)
    is_gradient = _C._current_graph_task_id() != -1 and not torch.is_grad_enabled()
    return not is_gradient and all(map(shadows.is_small, unknown))
