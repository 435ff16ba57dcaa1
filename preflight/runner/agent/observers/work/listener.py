"""Hears of all that reaches the virtual GPU: operators, collectives, Triton's kernels and CUDA graphs."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ... import dispatch, hooks
from ...imports import after_import
from ...tensors import tensor_bytes, tensors_in
from ..gpu import roles
from . import loading
from .kernels import Launch, inputs_of, launches_of
from .tally import Tally

_COLLECTIVES = {
    "allreduce": "all-reduce",
    "allgather": "gather",
    "reduce_scatter": "gather",  # the same traffic, the other way round
    "alltoall": "gather",
    "broadcast": "send",
    "send": "send",
}


class Listener:
    """While it is on, it adds all that it hears to `tally`."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.is_on = False
        self._weight_shapes: set[Any] = set()
        self._unwritten: set[int] = set()  # the addresses of tensors that were allocated, and that nothing has filled
        self._open_collectives = 0
        self._before_capture: tuple[Tally, bool] = (self.tally, False)
        self._before_skipped = Tally()

    def install(self) -> None:
        """Patch what launches kernels past torch's dispatcher."""
        dispatch.collective_starts.connect(self._on_collective)
        dispatch.collective_ends.connect(self._after_collective)
        after_import("triton.runtime.jit", lambda module: hooks.patch(module.JITFunction, "run", self._on_triton))
        after_import(
            "torch._inductor.runtime.triton_heuristics",
            lambda module: hooks.patch(module.CachingAutotuner, "run", self._on_inductor),
        )
        hooks.patch(torch.cuda.CUDAGraph, "capture_begin", self._on_capture)
        hooks.patch(torch.cuda.CUDAGraph, "capture_end", self._on_captured)
        hooks.patch(torch.cuda.CUDAGraph, "replay", self._on_replay)
        hooks.token_starts.connect(self._before_token)
        hooks.token_ends.connect(self._after_token)

    def turn(self, on: bool) -> None:
        """Start or stop listening. Operators cost nothing more while it is off."""
        if on == self.is_on:
            return
        self.is_on = on
        self._unwritten.clear()
        if on:
            self._weight_shapes = _weight_shapes()
            dispatch.operator_ran.connect(self._on_operator)
        else:
            dispatch.operator_ran.listeners.remove(self._on_operator)

    def take(self) -> Tally:
        """Return what has been heard, and start afresh."""
        heard, self.tally = self.tally, Tally()
        return heard

    def add(self, launch: Launch) -> None:
        """Count one kernel."""
        self.tally.add(launch, self._weight_shapes)

    def _on_operator(self, call: dispatch.Call, result: Any) -> None:
        if self._open_collectives:  # the copies with which a stand-in group answers
            return
        is_loading = loading.is_fetching()
        if not is_loading:
            self.tally.add_call()
        name = call.func._schema.name
        try:
            launches = launches_of(call, result)
            if launches:
                self._notice_extensions(call, result)
            elif "empty" in name:
                self._unwritten.add(_address(result))
            for launch in launches:
                if not is_loading or any(tensor.is_cuda for tensor in launch.tensors):
                    self.add(launch)
        except Exception:  # its schema or its tensors are of a form that we do not know, which must not end the job
            self.add(Launch("unknown", (), name=name))

    def _notice_extensions(self, call: dispatch.Call, result: Any) -> None:
        """An extension's kernel is unseen. It shows when an operator reads a tensor that no operator has written."""
        if not self._unwritten:
            return
        if call.func._schema.is_mutable:
            self._unwritten.difference_update(map(_address, tensors_in((call.args, call.kwargs))))
        self._unwritten.difference_update(map(_address, tensors_in(result)))
        if call.func._schema.name.endswith("_like"):
            return
        for tensor in inputs_of(call):
            if tensor.is_cuda and tensor.numel() and _address(tensor) in self._unwritten:
                self._unwritten.remove(_address(tensor))
                self.add(Launch("unknown", [tensor, tensor], name="an extension's kernels"))

    def _on_collective(self, call: dispatch.Call) -> None:
        self._open_collectives += 1
        namespace, _, name = call.func._schema.name.partition("::")
        if not self.is_on or namespace != "c10d":  # a functional collective calls one of these
            return
        self._unwritten.difference_update(map(_address, tensors_in(call.args)))
        kind = next((kind for word, kind in _COLLECTIVES.items() if word in name), None)
        group = next((one for one in call.args if isinstance(one, torch.ScriptObject)), None)
        if kind and group is not None:
            ranks = torch.distributed.ProcessGroup.unbox(group).size()
            self.tally.add_collective(kind, ranks, max(map(tensor_bytes, call.args)))

    def _after_collective(self) -> None:
        self._open_collectives -= 1

    def _on_triton(self, kernel: Any, *args: Any, **kwargs: Any) -> None:
        """What a kernel multiplies cannot be told from outside. Any other kernel is as slow as its traffic."""
        if not self.is_on or kwargs.get("warmup"):
            return
        tensors = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_cuda]
        self._unwritten.difference_update(map(_address, tensors))
        self.tally.add_call()
        if "tl.dot" in getattr(kernel, "src", ""):
            self.add(Launch("unknown", tensors, name=getattr(kernel, "__name__", "a Triton kernel")))
        else:
            self.add(Launch("fused", tensors))

    def _on_inductor(self, autotuner: Any, *args: Any, **kwargs: Any) -> None:
        self._on_triton(autotuner.fn, *args)

    def _before_token(self) -> None:
        self._before_skipped = self.take()

    def _after_token(self, skipped: int) -> None:
        """Count its work again for each token that generation has skipped."""
        token, self.tally = self.take(), self._before_skipped
        for _ in range(1 + skipped):
            self.tally.merge(token)

    def _on_capture(self, graph: Any, *args: Any, **kwargs: Any) -> None:
        self._before_capture = (self.take(), self.is_on)
        self.turn(True)

    def _on_captured(self, graph: Any) -> None:
        graph.preflight_tally = self.take()
        self.tally, was_on = self._before_capture
        self.turn(was_on)

    def _on_replay(self, graph: Any) -> None:
        if self.is_on:
            self.tally.add_call()
            self.tally.merge(graph.preflight_tally, has_calls=False)


def _address(tensor: torch.Tensor) -> int:
    with contextlib.suppress(RuntimeError):  # it is sparse, and has no one storage
        return tensor.untyped_storage().data_ptr()
    return -1


def _weight_shapes() -> set[Any]:
    shapes: set[Any] = set()
    for module in roles.modules():
        for weight in module._parameters.values():
            if weight is not None and not isinstance(weight, torch.nn.UninitializedParameter):
                shape = tuple(getattr(weight, "ds_shape", weight.shape))  # ZeRO-3 empties a weight between its uses
                shapes.update((shape, shape[::-1]))
    return shapes
