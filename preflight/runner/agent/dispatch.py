"""The one dispatch mode: it shows each of torch's operators to the substitutes, and then to the observers.

It is active only on the virtual GPU. A composite operator is taken apart, so both see only those that have kernels.
"""

from __future__ import annotations

import contextlib
import os
import threading
from functools import lru_cache
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .hooks import Hook
from .tensors import tensors_in
from .tracing import untraced

_C: Any = torch._C
_NEVER_TAKEN_APART = ("wait_tensor", "is_pinned", "_has_compatible_shallow_copy_type")


class Call(NamedTuple):
    """An operator with its arguments."""

    func: Any
    args: Any
    kwargs: dict[str, Any]

    def run(self) -> Any:
        """Run it as it was asked for."""
        return self.func(*self.args, **self.kwargs)


Runner = Callable[[Call], Any]

operator_ran: Hook[Callable[[Call, Any], None]] = Hook()  # with its result
collective_starts: Hook[Callable[[Call], None]] = Hook()  # on the card; the operators until it ends are the stand-in's
collective_ends: Hook[Callable[[], None]] = Hook()


class _Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True
    run: Runner = staticmethod(Call.run)
    carries_values: Callable[[Call], bool] = bool
    calls = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would quietly run the model eagerly."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return untraced(self._dispatch, func, types, args, kwargs or {})

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _C._len_torch_dispatch_stack() or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)  # the compiler is tracing, or it is a higher-order operator
        if _C._is_tracing():  # torch.jit.trace records a convolution by its inner call, and must not record ours
            with _C._SetExcludeDispatchKeyGuard(_C._dispatch_key_parse("Tracer"), False):
                return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl for kind in types):
            return NotImplemented  # the subclass comes back with the plain tensors that it wraps
        if key := _inner_key(func):
            if "c10d" in func.namespace and not any(tensor.is_cuda for tensor in tensors_in(args)):
                return func(*args, **kwargs)
            if "c10d" in func.namespace:
                return _run_collective(Call(func, args, kwargs), key)
            with following():
                return func._op_dk(key, *args, **kwargs)
        self.calls += 1
        call = Call(func, args, kwargs)
        result = self.run(call)
        operator_ran.fire(call, result)
        return result


_mode = _Mode()  # type: ignore[no-untyped-call]
_finished_gathers: dict[object, Any] = {}  # the handle of the first gather of these sizes


def _run_collective(call: Call, key: Any) -> Any:
    collective_starts.fire(call)
    try:
        if not _mode.carries_values(call):
            return _run_without_values(call, key)
        with following():
            return call.func._op_dk(key, *call.args, **call.kwargs)
    finally:
        collective_ends.fire()


def _run_without_values(call: Call, key: Any) -> Any:
    """A stand-in group gathers with one copy for each rank. Once it has accepted these sizes, that shows nothing."""
    if call.func._schema.name != "c10d::_allgather_base_":
        return call.func._op_dk(key, *call.args, **call.kwargs)
    output, own, group = call.args[:3]
    sizes = (torch.distributed.ProcessGroup.unbox(group).size(), output.shape, output.dtype, own.shape, own.dtype)
    if sizes not in _finished_gathers:
        _, _finished_gathers[sizes] = call.func._op_dk(key, *call.args, **call.kwargs)
    return output, _finished_gathers[sizes]


def substitute(wrap: Callable[[Runner], Runner]) -> None:
    """Put a substitute in front of the earlier ones. `wrap` gets what has run the operators so far."""
    _mode.run = wrap(_mode.run)


def follow_collectives_if(carries_values: Callable[[Call], bool]) -> None:
    """Spare the substitutes the other collectives' copies, of which a stand-in group makes one for each rank."""
    _mode.carries_values = carries_values


def count() -> int:
    """Return how many operators have run."""
    return _mode.calls


@contextlib.contextmanager
def following() -> Iterator[None]:
    """Follow the operators of this block. A substitute's own are otherwise not."""
    _C._push_on_torch_dispatch_stack(_mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def install() -> None:
    """Follow the operators of this thread and of every later one. A forked worker goes without."""
    thread: Any = threading.Thread
    start_thread, owner = thread._bootstrap_inner, os.getpid()

    def start_followed(self: threading.Thread) -> None:
        is_worker = os.getpid() != owner and not torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        with contextlib.nullcontext() if is_worker else following():
            start_thread(self)

    def leave_in_worker() -> None:
        """A process that was forked before CUDA started may yet become a rank."""
        if _C._cuda_isInBadFork() and _C._len_torch_dispatch_stack():
            _C._pop_torch_dispatch_stack(None)

    thread._bootstrap_inner = start_followed
    os.register_at_fork(after_in_child=leave_in_worker)
    _C._push_on_torch_dispatch_stack(_mode)


@lru_cache(maxsize=None)
def _inner_key(func: Any) -> Any:
    """Return the dispatch key of a kernel that only calls other operators, if this one has such a kernel.

    Composite operators arrive whole under `inference_mode`, and a fake group's collectives are copies.
    """
    namespace, _, name = func._schema.name.partition("::")
    keys = _C.DispatchKey

    def has_kernel(key: Any) -> bool:
        return bool(_C._dispatch_has_kernel_for_dispatch_key(func.name(), key))

    if name in _NEVER_TAKEN_APART or not _C._dispatch_has_kernel(func.name()):
        return None
    if "c10d" in namespace:
        return next(filter(has_kernel, (keys.CUDA, keys.CompositeExplicitAutograd)), None)
    if has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CUDA):
        return keys.CompositeImplicitAutograd
    return None
