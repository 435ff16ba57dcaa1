"""Follows every operator, and gives the script the values that it may turn into shapes or branches.

The operator itself always runs on the virtual GPU too, so that it allocates what it would on a real one.
"""

from __future__ import annotations

import weakref
from collections import deque
from types import FrameType
from typing import Any

import torch

from ... import dispatch, frames
from ...tensors import is_dense, is_whole, tensors_in, written_by
from .. import library
from ..blanks import is_blank, is_large
from . import assertions, shadows
from .doubt import Doubt
from .indices import RANGES, IndexChecker
from .operators import Call, describe
from .recipes import Recipe, Recipes, plain_on_cpu
from .shadows import ASSUMED, INVENTED, TRUE, UNKNOWN

MOST_UPLOAD_BYTES = 64 * 2**20  # keeping a batch's values means copying them
RECENT_FILLS = 8

_HOLDS_INVENTED = "_preflight_invented"  # marks a storage in RAM
_MASKS = (torch.bool, torch.uint8)

_C: Any = torch._C


class Values:
    """The innermost substitute, which runs each operator. Each public method is a way of doing so; see `describe`."""

    def __init__(self, recipes: Recipes, doubt: Doubt, indices: IndexChecker) -> None:
        self._recipes, self._doubt, self._indices = recipes, doubt, indices
        self._launches, self._seen_launches = library.launches(), 0
        self._fills: deque[weakref.ref[Any]] = deque(maxlen=RECENT_FILLS)

    def __call__(self, asked: dispatch.Call) -> Any:
        operator = describe(asked.func)
        if self._fills and self._launches.value != self._seen_launches:
            self._distrust_fills()
        if operator.handling == "run" and not self._doubt.sizes:  # nearly half of all calls
            return asked.run()
        call = Call(asked, operator)
        if operator.name in RANGES:
            self._indices.check(call)
        result = getattr(self, operator.handling)(call)
        self._seen_launches = self._launches.value
        if self._doubt.sizes:
            self._doubt.follow(call, result)
        return result

    def run(self, call: Call) -> Any:
        """It has no bearing on values."""
        return call.run()

    def adopt(self, call: Call) -> Any:
        """Take the values of a `torch.tensor(...)`, which were uploaded out of our sight."""
        tensor = call.run()
        if tensor.is_cuda and shadows.is_small(tensor):
            uploaded = torch.empty_like(tensor, device="cpu")
            if library.take_upload(uploaded.data_ptr(), tensor.data_ptr(), tensor.numel() * tensor.element_size()):
                shadows.write(tensor, uploaded, TRUE)
        return tensor

    def answer(self, call: Call) -> Any:
        """Give Python a number. Invented tensors pass assertions and are equal, so that a self-test passes."""
        inputs = [tensor for tensor in call.inputs() if tensor.is_cuda]
        if self._compute(inputs) >= ASSUMED:
            return _run_on_cpu(call)
        is_test = len(inputs) > 1 or inputs[0].dtype == torch.bool
        if is_test and (passing := assertions.answer_that_passes()) is not None:
            return passing
        if len(inputs) > 1:
            answer = call.operator.name == "allclose" or inputs[0].shape == inputs[1].shape
        else:
            answer = _run_on_cpu(call)
        self._doubt.note_read(inputs[0], answer)
        return answer

    def shape(self, call: Call) -> Any:
        """Find the size of the result on the CPU, and allocate that."""
        inputs = [tensor for tensor in call.inputs() if tensor.is_cuda]
        if not inputs or not all(map(is_dense, inputs)):
            return call.run()
        trust = max(self._compute(inputs), INVENTED)
        first = inputs[0]
        if call.operator.name == "nonzero" and (rows := _too_many_positions(first, trust)):
            result = first.new_empty((rows, first.dim()), dtype=torch.int64)
        else:
            result = self._placed(call, first, trust)
        if trust < ASSUMED and call.kwargs.get("output_size") is None:
            self._doubt.note_shape(call, list(tensors_in(result)))
        return result

    def select(self, call: Call) -> Any:
        """Do `masked_select` by indexing, as its kernel does."""
        if not call.args[0].is_cuda:
            return call.run()
        with dispatch.following():
            tensor, mask = torch.broadcast_tensors(*torch.atleast_1d(call.args))  # type: ignore[no-untyped-call]
            return torch.ops.aten.index.Tensor(tensor, [mask])

    def index(self, call: Call) -> Any:
        """Turn masks into positions, as the kernel would without values."""
        tensor, indices, *rest = call.args
        is_fill = bool(rest) and rest[0].numel() == 1 and len(indices) == 1 and not any(rest[1:2])
        if tensor.is_cuda and not is_fill:
            with dispatch.following():
                call.args = (tensor, [part for index in indices for part in _positions(index)], *rest)
        return self.follow(call)

    def follow(self, call: Call) -> Any:
        """Run it, and then keep its values or their recipe, or else mark them as unknown."""
        result = call.run()
        operator = call.operator
        written = written_by(call) if operator.written else []
        outputs = written or ([result] if isinstance(result, torch.Tensor) else list(tensors_in(result)))
        if not outputs or not all(map(is_dense, outputs)):
            return result
        if not outputs[0].is_cuda:
            self._download(call, outputs[0])
        elif not (operator.runs_on_cpu and self._give_values(call, outputs)):
            for tensor in written:
                shadows.forget(tensor)
            if operator.name == "_cudnn_rnn":
                self._doubt.note_recurrent(result)
        elif operator.is_fill:
            self._fills.append(weakref.ref(outputs[0].untyped_storage()))
        return result

    def _compute(self, tensors: list[torch.Tensor]) -> int:
        return min(map(self._recipes.compute, tensors), default=TRUE)

    def _placed(self, call: Call, first: torch.Tensor, trust: int) -> Any:
        """Run it on the CPU, and put its results on the card."""
        if shadows.is_small(first) or trust < ASSUMED:
            result = _run_on_cpu(call)
        else:
            with self._recipes.timed():
                result = _run_on_cpu(call)
        placed = [torch.empty_like(part, device=first.device) for part in tensors_in(result)]
        for on_card, on_cpu in zip(placed, tensors_in(result)):
            shadows.write(on_card, on_cpu, trust)
        return placed[0] if isinstance(result, torch.Tensor) else tuple(placed)

    def _give_values(self, call: Call, outputs: list[torch.Tensor]) -> bool:
        """Give the outputs their values, or a recipe for them. Returns whether that was possible and worth it."""
        are_floats = all(tensor.is_floating_point() for tensor in outputs)
        if are_floats and _C._current_graph_task_id() != -1 and not torch.is_grad_enabled():
            return False  # nobody makes a shape of a gradient
        inputs = call.inputs()
        if not all(map(is_dense, inputs)) or not all(tensor.is_cuda for tensor in outputs):
            return False
        kept = [tensor for tensor in outputs if call.operator.written and not is_whole(tensor)]
        trust = min(map(_trust_in, inputs + kept), default=TRUE)
        is_recordable = trust >= ASSUMED and _is_worth_recording(inputs, outputs)
        if is_recordable and self._recipes.record(call, inputs, outputs, trust):
            return True
        return all(map(shadows.is_small, outputs)) and self._invent(call, inputs, outputs, are_floats)

    def _invent(self, call: Call, inputs: list[torch.Tensor], outputs: list[torch.Tensor], are_floats: bool) -> bool:
        """Compute small outputs from what is known of the inputs, and from invented values for the rest."""
        uploads = [tensor for tensor in inputs if not tensor.is_cuda]
        if call.operator.is_heavy or any(map(is_blank, uploads)) or any(map(_is_beyond_reach, uploads)):
            return False
        on_card = [tensor for tensor in inputs if tensor.is_cuda and tensor.numel()]
        unknown = [tensor for tensor in on_card if _is_beyond_reach(tensor) or not shadows.shadow_of(tensor)]
        if unknown and call.operator.name in ("any", "all"):  # nothing is wrong with a tensor that nobody has seen
            shadows.write(outputs[0], torch.tensor(call.operator.name == "all", device="cpu"), INVENTED)
            return True
        if not _is_worth_inventing(unknown, are_floats):
            return False
        needed = [tensor for tensor in on_card if not _is_beyond_reach(tensor)]
        self._compute(needed + (outputs if call.operator.written else []))
        Recipe(call, outputs, INVENTED, is_deferred=False).follow()
        return True

    def _download(self, call: Call, target: torch.Tensor) -> None:
        if call.operator.name not in ("copy_", "_to_copy") or not target.is_cpu:
            return
        source = call.inputs()[0]
        if not source.is_cuda or not is_dense(source):
            return
        trust = self._recipes.compute(source)
        is_left_zero = trust == UNKNOWN and is_large(source)
        if not is_left_zero:
            target.copy_(shadows.read(source))
        if trust >= ASSUMED:
            vars(target.untyped_storage()).pop(_HOLDS_INVENTED, None)
            return
        vars(target.untyped_storage())[_HOLDS_INVENTED] = True
        if not _is_saving():
            self._doubt.note_read(source, None)

    def _distrust_fills(self) -> None:
        """A kernel was launched between two operators, and has probably written to what was just set up for it."""
        while self._fills:
            storage = self._fills.pop()()
            if storage is not None:
                shadows.forget_if_large(storage)
                shadows.distrust(storage)


def _run_on_cpu(call: Call) -> Any:
    def on_cpu(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return shadows.read(value)
        return plain_on_cpu(value)

    return call.func(*map(on_cpu, call.args), **{name: on_cpu(value) for name, value in call.kwargs.items()})


def _trust_in(tensor: torch.Tensor) -> int:
    if tensor.is_cuda:
        return shadows.trust_in(tensor)
    if is_blank(tensor):
        return UNKNOWN
    return INVENTED if _HOLDS_INVENTED in vars(tensor.untyped_storage()) else TRUE


def _is_saving() -> bool:
    return any(frame.f_code.co_name in ("save", "save_file") and _is_saver(frame) for frame in frames.running_frames())


def _is_saver(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("torch.serialization", "safetensors.torch")


def _is_beyond_reach(tensor: torch.Tensor) -> bool:
    """Whether it is a large tensor of floats, whose true values are no help once invented ones are mixed in."""
    return tensor.is_floating_point() and tensor.numel() * tensor.element_size() > shadows.NUMBERS.each


def _too_many_positions(mask: torch.Tensor, trust: int) -> int:
    """Return the rows of `nonzero` if they are not to be computed, and otherwise 0."""
    if trust < ASSUMED:
        return 0 if shadows.is_small(mask) else mask.numel()
    rows = int(shadows.read(mask).count_nonzero())
    return 0 if shadows.has_room(8 * rows * mask.dim(), torch.int64) else rows


def _positions(index: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    if index is None or not index.is_cuda or index.dtype not in _MASKS or not index.dim():
        return (index,)
    return index.nonzero().unbind(1)


def _is_worth_recording(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    """Large values are worth it unless they are weights or pictures, or follow from weights."""
    uploads = [tensor for tensor in inputs if not tensor.is_cuda]
    large_uploads = [tensor for tensor in uploads if tensor.numel() * tensor.element_size() > shadows.NUMBERS.each]
    if not large_uploads and all(map(shadows.is_small, outputs)):
        return True
    if any(tensor.requires_grad or isinstance(tensor, torch.nn.Parameter) for tensor in inputs + outputs):
        return False
    for tensor in uploads:
        size = tensor.numel() * tensor.element_size()
        is_picture = tensor.dim() > 3 and tensor.shape[1] == 3
        if is_picture or size > MOST_UPLOAD_BYTES or not shadows.has_room(size, tensor.dtype):
            return False
    return all(tensor.untyped_storage().nbytes() <= shadows.LARGE.each for tensor in outputs)


def _is_worth_inventing(unknown: list[torch.Tensor], are_floats: bool) -> bool:
    if not all(tensor.is_floating_point() for tensor in unknown):
        return False
    if are_floats:
        return all(map(shadows.is_small, unknown))
    return all(tensor.numel() <= shadows.MOST_INVENTED_ELEMENTS for tensor in unknown)
