"""Traces a training step on fake tensors, which have shapes and types but no data."""

from __future__ import annotations

import logging
import os
import traceback
import weakref
from typing import Any, Callable

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from . import gpu_operators
from .tensors import tensor_bytes, tensors_in
from .trace_batches import loss_of, make_batch
from .trace_models import Untraceable, load_config, load_factory, prepare


def main(step: dict[str, Any], send: Callable[[Any], None]) -> None:
    logging.disable(logging.ERROR)  # fake tensors log a traceback beside each exception
    try:
        send(trace(step))
    except Untraceable as error:
        send({"error": str(error), "cure": error.cure})
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        send({"error": f"{error.func} depends on a tensor's values{place_of(error)}"})
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        send({"error": f"{type(error).__name__}: {first_line}{place_of(error)}"})


def place_of(error: Exception) -> str:
    """The last line that is neither torch's nor ours."""
    folders = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(folders)]
    return f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""


def trace(step: dict[str, Any]) -> dict[str, Any]:
    if step["on_gpu"]:
        gpu_operators.follow()
    make_model = load_factory(step["factory"]) if step["factory"] else load_config(step)
    with FakeTensorMode(allow_non_fake_inputs=True):
        with Ledger():  # for its answers to `.item()`
            model = make_model()
            base_parameters = sum(weight.numel() for weight in model.parameters())
            prepare(model, step)
        peaks = [run_step(model, step, batch_size) for batch_size in step["batch_sizes"]]
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return {"parameters": base_parameters, "trainable_parameters": trained, "peaks": peaks}


def run_step(model: torch.nn.Module, step: dict[str, Any], batch_size: int) -> dict[str, float]:
    model.zero_grad(set_to_none=True)
    with Ledger([*model.parameters(), *model.buffers()], on_cpu=not step["on_gpu"]) as ledger:
        batch = make_batch(model, step, batch_size)
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=step["autocast"]):
            loss = loss_of(model, batch)
        recomputed: list[object] = []
        with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: recomputed.append(module)):
            loss.backward()
    if step["checkpointing"] and not recomputed:
        raise Untraceable("the model recomputes no activations", "turn checkpointing on inside model.factory")
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    activations, gradient_bytes = ledger.peak(without=gradients), sum(storage_of(one).nbytes() for one in gradients)
    return {
        "activations": activations,
        "gradient_share": (ledger.peak(without=[]) - activations) / (gradient_bytes or 1),
    }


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
            return placeholder(func, args[0])
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided:
                self._note(tensor.untyped_storage())
        if self._on_cpu and (size := scratch_bytes(func, args, result)):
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
        left_out = {self._serials.get(storage._cdata) for storage in map(storage_of, without)}
        held = most = 0
        for serial, change in self._changes:
            held += 0 if serial in left_out else change
            most = max(most, held)
        return most


def scratch_bytes(func: Any, args: Any, result: Any) -> int:
    """oneDNN copies a convolution's tensors into a layout of its own: seen with torch 2.13's profiler on six shapes."""
    if func is torch.ops.aten.convolution.default:
        return max(tensor_bytes(args[0]), tensor_bytes(result))
    return tensor_bytes(args[:2]) if func is torch.ops.aten.convolution_backward.default else 0


def storage_of(tensor: torch.Tensor) -> Any:
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def placeholder(func: Any, tensor: torch.Tensor) -> bool | float:
    """An answer to `.item()`. A test fails, as a check for NaN does; a count could be a shape, so it gets none."""
    if func is not torch.ops.aten._local_scalar_dense.default or tensor.dtype == torch.bool:
        return False
    if tensor.is_floating_point():
        return 0.0
    raise DataDependentOutputException(func)
