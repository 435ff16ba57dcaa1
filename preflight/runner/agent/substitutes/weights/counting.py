"""Follows the operators that touch RAM, and skips those that would only write weights or zeros into it."""

from __future__ import annotations

import contextlib
import sys
from functools import lru_cache
from typing import Any

import torch

from ...dispatch import Call, Runner
from ...tensors import is_dense, is_whole, tensors_in, written_by
from .. import blanks, library
from ..values import operators, shadows
from ..values.doubt import Doubt
from . import shapes

LEAST_ZEROED_BYTES = 4 * blanks.MiB

_ATEN: Any = torch.ops.aten

# The method of `Counting` for each operator that does more than compute.
_HANDLINGS = {
    "run": ("_unsafe_view", "_reshape_alias", "unsafe_split", "unsafe_split_with_sizes", "set_", "lift_fresh"),
    "resize": ("resize_", "resize_as_"),
    "allocate": ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    "zeros": ("zeros", "zeros_like", "new_zeros"),
    "clear": ("zero_", "fill_"),
    "draw": ("rand", "randn", "normal", "normal_", "uniform_"),
    "duplicate": ("_to_copy", "clone", "_pin_memory"),
    "copy": ("copy_",),
}
_ALLOCATORS = {"zeros": "empty.memory_format", "zeros_like": "empty_like.default", "new_zeros": "new_empty.default"}
_SCATTERING = ("index", "scatter", "put")
_WEIGHT_INTEGERS = (torch.uint8, torch.int8)  # of quantized weights, and of any that travel as bytes


@lru_cache(maxsize=None)
def _handling(func: Any) -> str:
    name = _name(func)
    for handling, names in _HANDLINGS.items():
        if name in names:
            return handling
    gives_tensors = any("Tensor" in str(one.type) for one in func._schema.returns)
    is_query = name.startswith(("is_", "_has_", "sym_", "record_stream")) and not gives_tensors
    return "run" if func.is_view or torch.Tag.inplace_view in func.tags or is_query else "compute"


def _name(func: Any) -> str:
    return str(func._schema.name.partition("::")[2])


class Counting:
    """Counts weights in RAM. Each public method but the first is one way of handling an operator."""

    def __init__(self, runner: Runner, doubt: Doubt) -> None:
        self._runner, self._doubt = runner, doubt
        self._held_weight_bytes = 0

    def __call__(self, call: Call) -> Any:
        return getattr(self, _handling(call.func))(call)

    def adopt(self, weight: torch.Tensor) -> None:
        """Make a new weight blank if it has yet to be initialised."""
        if not blanks.is_in_ram(weight) or not is_whole(weight) or blanks.is_blank(weight):
            return
        if (blanks.is_zeroed(weight) or blanks.is_unwritten(weight)) and not self._may_hold(weight.nbytes):
            library.drop_pages(weight.data_ptr(), weight.nbytes, is_for_good=True)
            blanks.taint(weight)

    def _may_hold(self, size: int) -> bool:
        self._held_weight_bytes += size
        return self._held_weight_bytes <= blanks.HELD_WEIGHT_BYTES

    def run(self, call: Call) -> Any:
        """It reads and writes nothing."""
        return self._runner(call)

    def resize(self, call: Call) -> Any:
        """It may move the storage."""
        tensor = call.args[0]
        if not blanks.is_in_ram(tensor):
            return self._runner(call)
        before = tensor.untyped_storage().data_ptr()
        result = self._runner(call)
        if tensor.untyped_storage().data_ptr() != before:
            blanks.after_move(tensor.untyped_storage())
        return result

    def allocate(self, call: Call) -> Any:
        """Drop the pages that malloc has used before, so that it shows whether the tensor gets written."""
        tensor = self._runner(call)
        if blanks.is_in_ram(tensor) and blanks.is_large(tensor):
            library.drop_pages(tensor.data_ptr(), tensor.untyped_storage().nbytes(), is_for_good=False)
            if any(map(blanks.is_blank, tensors_in(call.args))):
                blanks.taint(tensor)
        return tensor

    def zeros(self, call: Call) -> Any:
        """Allocate, and then clear."""
        template = next(tensors_in(call.args), None)
        device = call.kwargs.get("device") or ("cpu" if template is None else template.device)
        is_strided = (template is None or is_dense(template)) and call.kwargs.get("layout") in (None, torch.strided)
        if str(device) != "cpu" or not is_strided or call.func._overloadname != "default":
            return self._runner(call)
        packet, overload = _ALLOCATORS[_name(call.func)].split(".")
        tensor = self.allocate(call._replace(func=getattr(getattr(_ATEN, packet), overload)))
        return self.clear(Call(_ATEN.zero_.default, (tensor,), {}))

    def clear(self, call: Call) -> Any:
        """Count zeros that fill a large storage."""
        tensor, *value = call.args
        is_zero = not value or (type(value[0]) in (int, float) and value[0] == 0)
        if not is_zero or not blanks.is_in_ram(tensor):
            return self.compute(call)
        if _may_be_zeroed(tensor):
            blanks.write_zeros(tensor)
        return tensor if blanks.is_zeroed(tensor) else self.compute(call)

    def draw(self, call: Call) -> Any:
        """Random numbers that a module draws as it is built are weights, though no parameter holds them yet."""
        operands = list(tensors_in((call.args, call.kwargs)))
        if _name(call.func).endswith("_"):
            is_new = blanks.is_in_ram(operands[0]) and not blanks.block_of(operands[0])
            size = operands[0].nbytes if is_new and blanks.is_unwritten(operands[0]) else 0
        elif not operands and str(call.kwargs.get("device")) == "cpu":
            shape = next(part for part in call.args if isinstance(part, (list, tuple)))
            size = torch.empty(shape, dtype=call.kwargs.get("dtype"), device="meta").nbytes
        else:
            size = 0
        if size >= blanks.LARGE_BYTES and _is_building_a_module() and not self._may_hold(size):
            return shapes.skip(call)
        return self.compute(call)

    def duplicate(self, call: Call) -> Any:
        """Allocate, and then copy."""
        source, options = call.args[0], dict(call.kwargs)
        device = options.get("device") or source.device
        if source.is_cuda:
            is_counted = device.type == "cpu" and is_weights_on_card(source)
        else:
            is_counted = blanks.is_in_ram(source) and blanks.is_large(source) and device.type != "meta"
            is_counted = is_counted and (blanks.is_blank(source) or blanks.is_zeroed(source))
        if not is_counted or options.get("layout") not in (None, torch.strided):
            return self._runner(call) if device.type != "cpu" else self.compute(call)
        non_blocking = bool(options.pop("non_blocking", False))
        if _name(call.func) == "_pin_memory" or (source.is_cuda and non_blocking):
            options["pin_memory"] = True
        target = self.allocate(Call(_ATEN.empty_like.default, (source,), options))
        return self.copy(Call(_ATEN.copy_.default, (target, source, non_blocking), {}))

    def copy(self, call: Call) -> Any:
        """Count a copy of weights or zeros. Data is copied, and makes a blank storage true if it fills it."""
        target, source, *rest = call.args
        non_blocking = bool(rest and rest[0])
        if target.is_cuda and blanks.is_blank(source) and blanks.is_large(source):
            return self._runner(call._replace(args=(target, _staged(source, target, non_blocking), *rest)))
        if not blanks.is_in_ram(target):
            return self._runner(call)
        if source.is_cuda and _takes_download(target, source):
            self._stage_on_card(source, target, non_blocking)
            blanks.write_blank(target)
            return target
        if blanks.is_blank(source):
            return self.compute(call)
        if blanks.is_in_ram(source) and blanks.is_zeroed(source) and blanks.is_large(target):
            return self.clear(Call(_ATEN.zero_.default, (target,), {}))
        if is_whole(target):
            blanks.forget(target.untyped_storage())
        return self._run_for_real(call)

    def _stage_on_card(self, source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
        """Allocate what torch would, to download a tensor that is scattered or that the card must convert."""
        dtype = target.dtype if non_blocking else source.dtype
        if dtype != source.dtype or not (source.is_contiguous() or source.stride() == target.stride()):
            self._runner(Call(_ATEN.empty_like.default, (source,), {"dtype": dtype}))

    def compute(self, call: Call) -> Any:
        """Skip it if any of its tensors is blank. Its results are then blank too."""
        operands = list(tensors_in((call.args, call.kwargs) if call.kwargs else call.args))
        if not operands or operands[0].is_cuda or not all(map(blanks.is_in_ram, operands)):
            return self._runner(call)
        blank = list(filter(blanks.is_blank, operands))
        if not blank or _only_lends_its_type(call):
            return self._run_for_real(call)
        name = _name(call.func)
        if name in ("equal", "allclose"):
            self._doubt.note_read(blank[0], True)
            return call.args[0].shape == call.args[1].shape
        if name == "_local_scalar_dense" and _is_a_byte_of_a_file(blank[0]):
            return 0  # Linux would read megabytes ahead of it
        if name != "_local_scalar_dense" and all(map(_may_be_blanked, written_by(call))):
            with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):  # it may need values
                return shapes.skip(call, shapes.value_of(blank[-1] if name == "copy_" else blank[0]))
        return self._run_on_blanks(call, blank[0])

    def _run_on_blanks(self, call: Call, first: torch.Tensor) -> Any:
        """Let invented values out: into Python, into a shape, or among data."""
        result = self._run_for_real(call)
        outputs = [] if written_by(call) else list(filter(blanks.is_in_ram, tensors_in(result)))
        for tensor in outputs:
            blanks.taint(tensor)
        if outputs and torch.Tag.dynamic_output_shape in call.func.tags:
            self._doubt.note_shape(operators.Call(call, operators.describe(call.func)), outputs)
        elif not outputs:
            self._doubt.note_read(first, result if isinstance(result, (int, float)) else None)
        return result

    def _run_for_real(self, call: Call) -> Any:
        """Run it, and stop counting the pages that it gives to a counted storage."""
        for tensor in written_by(call):
            block = blanks.block_of(tensor)
            if block and any(part in _name(call.func) for part in _SCATTERING):
                block.note_scattered_write(sum(one.nbytes for one in tensors_in(call.args[1:])))
            elif block and tensor.numel():
                span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
                width = tensor.element_size()
                block.note_write(int(tensor.storage_offset()) * width, span * width, is_real=True)
        return self._runner(call)


def _only_lends_its_type(call: Call) -> bool:
    return _name(call.func).startswith("new_")


def _is_a_byte_of_a_file(tensor: torch.Tensor) -> bool:
    """`torch.asarray` looks at the first byte of each storage that safetensors gives it."""
    return tensor.dtype == torch.uint8 and not tensor.dim() and not blanks.block_of(tensor)


def _is_large_blank(tensor: torch.Tensor) -> bool:
    return blanks.is_blank(tensor) and tensor.untyped_storage().nbytes() >= blanks.LARGE_BYTES


def _may_be_blanked(tensor: torch.Tensor) -> bool:
    """A table of data does not become blank for one row that is computed from weights."""
    if blanks.is_blank(tensor):
        return True
    if not blanks.is_own(tensor.untyped_storage()):
        return False
    return is_whole(tensor) or blanks.is_large(tensor) or blanks.is_zeroed(tensor)


def _may_be_zeroed(tensor: torch.Tensor) -> bool:
    if tensor.nbytes < LEAST_ZEROED_BYTES or not is_whole(tensor) or blanks.block_of(tensor):
        return False
    return blanks.is_unwritten(tensor) and torch.utils.data.get_worker_info() is None


def is_weights_on_card(tensor: torch.Tensor) -> bool:
    """Whether it is large, and nobody knows its values. Masks and indices are left to become shapes and branches."""
    if not is_dense(tensor) or not (tensor.is_floating_point() or tensor.dtype in _WEIGHT_INTEGERS):
        return False
    return blanks.is_large(tensor) and not shadows.is_true(tensor)


def _takes_download(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Offloading also copies small weights, into the flat buffers that hold the large ones."""
    return _is_large_blank(target) or (is_weights_on_card(source) and _may_be_blanked(target))


def _staged(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> torch.Tensor:
    """Return the blank in place of the copy that torch would make in RAM, to convert a tensor before its upload."""
    dtype = source.dtype if non_blocking else target.dtype
    is_in_order = source.is_contiguous() or source.stride() == target.stride()
    if dtype == source.dtype and source.shape == target.shape and is_in_order:
        return source
    staged = torch.empty_like(target, dtype=dtype, device="cpu")
    blanks.write_blank(staged)
    return staged


def _is_building_a_module() -> bool:
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
        frame = frame.f_back
    return False
