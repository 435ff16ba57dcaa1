"""Keeps account of what the invented values may have changed: how the job trains, and how many bytes it holds."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch

from ... import blame, frames, source
from ...observers.gpu import peak
from ...tensors import is_dense, is_whole, tensors_in
from .operators import Call
from .recipes import Recipes

MOST_LINES = 20
GROWTH = 1.5  # a margin for a size that was invented or guessed, where nothing else bounds it
GRADIENTS = 2  # for each such tensor that is followed, the backward pass may hold another that is not
FEW_ELEMENTS = 4096
SHORT = 16  # an invented length of which the real one can hardly be a fraction
LOOP_HEAD = 16  # operators
RECURRENT_WORKSPACE = 6  # times the output, as the library guesses it

_METRICS = ("torchmetrics.", "torcheval.", "ignite.metrics.")
_ATTRIBUTE = "_preflight_size"


class Size(NamedTuple):
    """The length of a dimension, which came from invented values."""

    length: int
    most: float  # that it could really be


class Doubt:
    """Hears of each invented value that reaches Python or becomes a shape, and follows the tensors of that shape."""

    def __init__(self, recipes: Recipes) -> None:
        self._recipes = recipes
        self.reads: dict[str, bool] = {}  # each line, and whether it may have decided how the job trains
        self.shape_at: str | None = None
        self.unbounded_at: str | None = None  # where an invented number became a size
        self.has_guessed_sizes = False
        self.sizes: dict[int, Size] = {}  # of this batch, by length
        self.most_less = self.most_more = 0  # the bytes that may not be there, and those that may come on top
        self.is_all_in_doubt = False
        self._less = self._more = 0
        self._since_loop: int | None = None  # operators since Python began to loop over an invented length
        self._selecting: set[str] = set()  # the lines that have made a shape in this batch
        self._has_given_integer = False

    @property
    def may_have_set_an_index(self) -> bool:
        """Whether Python may have made this batch's indices, or the model's sizes, of invented values."""
        return self._has_given_integer or any(self.reads.values())

    def next_batch(self, *_: object) -> None:
        """Forget the lengths so far."""
        self.sizes.clear()
        self._selecting.clear()
        self._since_loop = None
        self._has_given_integer = False

    def note_read(self, tensor: torch.Tensor, answer: Any) -> None:
        """Take note that Python has read this tensor: as `answer`, or if that is None, as a copy on the CPU."""
        if _is_drawing_weights():
            return
        blame.note_invention()
        is_test, has_gradients = isinstance(answer, bool), torch.is_grad_enabled()
        use = source.Use() if is_test else source.use_of_number(is_integer=not tensor.is_floating_point())
        # Many scripts evaluate before they train. A number read without gradients is such a score.
        may_decide = peak.is_setting_up() and (is_test or (has_gradients and use.decides))
        is_size = use.allocates or (use.cuts and has_gradients)
        if answer is None or is_size or not (is_test or tensor.is_floating_point()):
            self._has_given_integer = True
        if (may_decide or is_size) and _is_for_a_metric():
            may_decide = is_size = False
        if may_decide and sum(self.reads.values()) < MOST_LINES:
            self.reads[_line()] = True
        elif len(self.reads) < MOST_LINES:
            self.reads.setdefault(_line(), False)
        if is_size and not _is_trial_run():
            self._note_unbounded()
            length = int(answer or 0)
            self.is_all_in_doubt |= answer is None or length > SHORT  # arithmetic may hide where it went
            self.sizes[length] = Size(length, length * GROWTH)

    def note_shape(self, call: Call, results: list[torch.Tensor]) -> None:
        """Take note that the length of the first of these results came from invented values."""
        blame.note_invention()
        self._has_given_integer = True
        name, first = call.operator.name, call.args[0]
        length = results[0].shape[0] if results[0].dim() else 1
        is_as_asked = name == "bincount" and len(call.args) > 2 and length == call.args[2]
        if is_as_asked or _is_trial_run() or _is_for_a_metric():
            return
        line = _line()
        self.shape_at = self.shape_at or line
        # Invented integers are all alike, and a length of 1 cannot be told from any other dimension.
        has_collapsed = "unique" in name and length == 1 and first.numel() > FEW_ELEMENTS
        if torch.is_grad_enabled() and (has_collapsed or name == "repeat_interleave"):
            self._note_unbounded()
        size = Size(length, length * GROWTH)
        if name not in ("bincount", "repeat_interleave"):
            whole = len(first) if name == "nms" else first.numel()
            # A line that selects again and again, as a router does for each expert, shares one whole out among them.
            size = Size(length, min(size.most, whole) if line in self._selecting else whole)
        self._selecting.add(line)
        self._since_loop = None
        self.sizes[length] = size
        self._mark(results[0], size)

    def note_longest(self, lengths: list[int]) -> None:
        """Take note that generated sequences have been given their greatest length, and may really end sooner."""
        if not _is_trial_run():
            self.shape_at = self.shape_at or _line()
            self.sizes.update({length: Size(length, length) for length in lengths})

    def note_recurrent(self, results: tuple[torch.Tensor, ...]) -> None:
        """Take note of the buffers of one of cuDNN's recurrent layers, whose sizes are guessed."""
        self.has_guessed_sizes = True
        output, reserve = results[0], results[3]
        size = max(reserve.numel(), RECURRENT_WORKSPACE * output.numel() * output.element_size())
        self._count((reserve if reserve.numel() else output).untyped_storage(), size, round(size * (GROWTH - 1)))

    def follow(self, call: Call, result: Any) -> None:
        """Mark the results that have an invented length, whether from an input or by way of Python's `len`."""
        self._follow_loop()
        inputs = [tensor for tensor in tensors_in(call.args) if _has_storage(tensor)]
        sizes = [size for size in map(_size_of, inputs) if size]
        outputs = [tensor for tensor in tensors_in(result) if _has_storage(tensor)]
        if sizes and call.operator.name == "unbind":
            is_loop = not any(call.args[1:]) and sizes[0].length == len(outputs)
            if is_loop and torch.is_grad_enabled():
                self._since_loop = 0
        elif sizes and call.operator.name == "cat" and outputs:
            self._follow_joined(outputs[0], sizes)
        else:
            for tensor in outputs:
                self._follow_one(tensor, inputs, sizes, is_view=call.func.is_view)

    def _follow_loop(self) -> None:
        """A loop over an invented length may run anything, unless it starts by selecting, as one over experts does."""
        if self._since_loop is not None:
            self._since_loop += 1
            self.is_all_in_doubt |= self._since_loop > LOOP_HEAD

    def _follow_joined(self, tensor: torch.Tensor, sizes: list[Size]) -> None:
        size = next((size for size in sizes if size.length in tensor.shape), None)
        more = sum(one.most - one.length for one in sizes)
        self._mark(tensor, size or Size(len(tensor), len(tensor) + more))

    def _follow_one(self, tensor: torch.Tensor, inputs: list[torch.Tensor], sizes: list[Size], is_view: bool) -> None:
        size = next((size for size in sizes if size.length in tensor.shape), None)
        if not size and not (is_view and inputs and tensor.numel() == inputs[0].numel()):
            lengths = (length for length in tensor.shape if length > 1 and length in self.sizes)
            new = [length for length in lengths if not any(length in one.shape for one in inputs)]
            size = self.sizes[new[0]] if new else None
        if size and is_view:  # it holds no bytes of its own, but what is made of it does
            vars(tensor.untyped_storage()).setdefault(_ATTRIBUTE, size)
        elif size and not any(tensor is one for one in inputs):
            self._mark(tensor, size)

    def _mark(self, tensor: torch.Tensor, size: Size) -> None:
        storage = tensor.untyped_storage()
        if _ATTRIBUTE in vars(storage):
            return
        vars(storage)[_ATTRIBUTE] = size
        shape = list(tensor.shape)
        if size.length in shape:
            shape.remove(size.length)
        each = torch.Size(shape).numel() * tensor.element_size()
        self._count(storage, storage.nbytes(), round(each * (size.most - size.length)))

    def _count(self, storage: Any, less: int, more: int) -> None:
        self._add(GRADIENTS * less, more)
        weakref.finalize(storage, self._add, -GRADIENTS * less, -more).atexit = False

    def _add(self, less: int, more: int) -> None:
        self._less += less
        self._more += more
        self.most_less = max(self.most_less, self._less)
        if not self._recipes.is_spent:  # otherwise earlier steps have shown the true sizes
            self.most_more = max(self.most_more, self._more)

    def _note_unbounded(self) -> None:
        if not self._recipes.is_spent:
            self.unbounded_at = self.unbounded_at or _line()


def _has_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and is_dense(tensor)


def _size_of(tensor: torch.Tensor) -> Size | None:
    """Return the invented length that this tensor has. In a reshaped one, it is taken to be in the first dimension."""
    size: Size | None = vars(tensor.untyped_storage()).get(_ATTRIBUTE)
    if size is None or size.length in tensor.shape:
        return size
    if not tensor.dim() or len(tensor) < 2:
        return None
    return Size(len(tensor), len(tensor) * (size.most / max(size.length, 1) if is_whole(tensor) else 1))


def _line() -> str:
    return frames.running_line() or "unknown"


def _is_trial_run() -> bool:
    """The tensors of an evaluation before training are gone by the first step."""
    return peak.is_setting_up() and not torch.is_grad_enabled()


def _is_drawing_weights() -> bool:
    """`trunc_normal_` asks whether to draw again, and the answer changes nothing but the weights' values."""
    return any(frame.f_globals.get("__name__") == "torch.nn.init" for frame in frames.running_frames())


def _is_for_a_metric() -> bool:
    """What these libraries make of a prediction changes nothing in the step."""
    return any(str(frame.f_globals.get("__name__")).startswith(_METRICS) for frame in frames.running_frames())
