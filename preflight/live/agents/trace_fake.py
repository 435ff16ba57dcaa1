"""Traces a training step on fake tensors, which have shapes and types but no data. Any build of torch can."""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable

import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from . import gpu_operators
from .tensors import tensor_bytes, tensors_in
from .trace_batches import make_batch, run_passes
from .trace_models import Untraceable, count_parameters, load_model, prepare

NEEDS_VALUES = "use a CUDA build of torch, which needs no GPU for this"


def trace(step: dict[str, Any]) -> dict[str, Any]:
    """Return the model's parameter counts and a peak for each batch size."""
    if step["on_gpu"]:
        gpu_operators.follow()
    make_model = load_model(step)
    _allow_casting_fakes()
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            with Ledger():  # for its answers to `.item()`
                model = make_model()
                parameters = count_parameters(model)
                prepare(model, step)
            _assume_unpacked_batches()
            peaks = [_measure(model, step, batch_size) for batch_size in step["batch_sizes"]]
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        cure = NEEDS_VALUES if step["on_gpu"] else "run `preflight measure`"
        raise Untraceable(f"{error.func} depends on a tensor's values", cure) from error
    return {"parameters": parameters, "trainable_parameters": count_parameters(model, trainable=True), "peaks": peaks}


def _measure(model: nn.Module, step: dict[str, Any], batch_size: int) -> dict[str, float]:
    model.zero_grad(set_to_none=True)
    with Ledger([*model.parameters(), *model.buffers()], on_cpu=not step["on_gpu"]) as ledger:
        autocast = torch.autocast("cpu", dtype=torch.bfloat16, enabled=step["autocast"])
        run_passes(model, make_batch(model, step, batch_size), step, autocast)
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    activations, gradient_bytes = ledger.peak(without=gradients), sum(_storage_of(one).nbytes() for one in gradients)
    return {
        "activations": activations,
        "gradient_share": (ledger.peak(without=[]) - activations) / (gradient_bytes or 1),
    }


def _assume_unpacked_batches() -> None:
    """With values that it cannot read, transformers builds an attention mask that a real step does without."""
    masking: Any = sys.modules.get("transformers.masking_utils")
    if masking:
        masking.find_packed_sequence_indices = lambda position_ids: None


def _allow_casting_fakes() -> None:
    """`Module.to` cannot swap a fake parameter's data, so it gets a new parameter. Nothing leaves the CPU."""
    module_class: Any = nn.Module

    def apply(model: nn.Module, convert: Callable[[Any], Any], recurse: bool = True) -> nn.Module:
        converted: dict[Any, Any] = {}  # tied weights stay tied
        for module in model.modules():
            held: list[dict[str, Any]] = [module._parameters, module._buffers]
            for tensors in held:
                for name, old in tensors.items():
                    if old is not None and old not in converted:
                        new = convert(old.detach())
                        converted[old] = nn.Parameter(new, old.requires_grad) if tensors is held[0] else new
                    tensors[name] = converted.get(old)
        return model

    module_class._apply = apply
    module_class.cuda = lambda model, device=None: model


class Ledger(TorchDispatchMode):
    """Records each storage that an operator makes, and when it is freed."""

    def __init__(self, existing: list[torch.Tensor] | None = None, on_cpu: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._on_cpu = on_cpu
        self._serials = {tensor.untyped_storage()._cdata: -1 for tensor in existing or ()}
        self._changes: list[tuple[int, int]] = []  # a storage's serial number, and the bytes gained

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except DataDependentOutputException:
            return _placeholder(func, args[0])
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided:
                self._note(tensor.untyped_storage())
        if self._on_cpu and (size := _scratch_bytes(func, args, result)):
            self._changes += [(-1, size), (-1, -size)]
        return result

    def _note(self, storage: Any) -> None:
        if storage._cdata not in self._serials:
            self._serials[storage._cdata] = len(self._changes)
            self._changes.append((len(self._changes), storage.nbytes()))
            weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())

    def _free(self, address: int, size: int) -> None:
        self._changes.append((self._serials.pop(address), -size))

    def peak(self, without: list[torch.Tensor]) -> int:
        """Return the most that was held at once, leaving out these tensors."""
        left_out = {self._serials.get(storage._cdata) for storage in map(_storage_of, without)}
        held = most = 0
        for serial, change in self._changes:
            held += 0 if serial in left_out else change
            most = max(most, held)
        return most


def _scratch_bytes(func: Any, args: Any, result: Any) -> int:
    """oneDNN copies a convolution's tensors into a layout of its own: seen with torch 2.13's profiler on six shapes."""
    if func is torch.ops.aten.convolution.default:
        return max(tensor_bytes(args[0]), tensor_bytes(result))
    return tensor_bytes(args[:2]) if func is torch.ops.aten.convolution_backward.default else 0


def _storage_of(tensor: torch.Tensor) -> Any:
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _placeholder(func: Any, tensor: torch.Tensor) -> bool | float:
    """An answer to `.item()`. A test fails, as a check for NaN does; a count could be a shape, so it gets none."""
    if func is not torch.ops.aten._local_scalar_dense.default or tensor.dtype == torch.bool:
        return False
    if tensor.is_floating_point():
        return 0.0
    raise DataDependentOutputException(func)
