"""The one place that patches torch's training loop. Observers and substitutes connect to the hooks below.

No hook fires while torch.compile is tracing. `dispatch.py` does the same for single operators.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Generic, TypeVar

import torch
from torch._compile import _disable_dynamo
from torch.nn import Module
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import frames
from .imports import after_import

_Listener = TypeVar("_Listener", bound=Callable[..., None])


class Hook(Generic[_Listener]):
    """Calls its listeners, in the order in which they connected."""

    def __init__(self) -> None:
        self.listeners: list[_Listener] = []

    def connect(self, listener: _Listener) -> None:
        """Have this function called from now on."""
        self.listeners.append(listener)

    def fire(self, *arguments: Any) -> None:
        """Call each listener."""
        for listener in self.listeners:
            listener(*arguments)


module_made: Hook[Callable[[Module], None]] = Hook()  # it gained a weight or a child, or is a deep copy
mode_changes: Hook[Callable[[Module, bool], None]] = Hook()  # it is about to be put in training mode, or out of it
early_forward: Hook[Callable[[Module, Any], None]] = Hook()  # a call with gradients, before the first backward pass
early_forward_without_gradients: Hook[Callable[[Module], None]] = Hook()
backward_starts: Hook[Callable[[], None]] = Hook()
backward_ends: Hook[Callable[[], None]] = Hook()
optimizer_starts: Hook[Callable[[Any], None]] = Hook()
optimizer_ends: Hook[Callable[[Any], None]] = Hook()
step_ends: Hook[Callable[[int, Any], None]] = Hook()  # with the training step's number, and its optimizer
gradients_cleared: Hook[Callable[[], None]] = Hook()
loader_starts: Hook[Callable[[Any, Any], None]] = Hook()  # with an iterator that is about to be set up, and its loader
epoch_starts: Hook[Callable[[Any], None]] = Hook()  # with an iterator that is set up, or that starts again
batch_wanted: Hook[Callable[[Any], None]] = Hook()  # with the iterator
fetch_starts: Hook[Callable[[Any], None]] = Hook()  # with the dataset, in the process that makes the batch
fetch_ends: Hook[Callable[[], None]] = Hook()  # also where it gave no batch
batch_fetched: Hook[Callable[[Any], None]] = Hook()  # in a worker, if the loader has any
save_starts: Hook[Callable[[Any], None]] = Hook()  # with the path or the file object
token_starts: Hook[Callable[[], None]] = Hook()  # one that is decoded just before generation skips some, or just after
token_ends: Hook[Callable[[int], None]] = Hook()  # with the number of skipped tokens that its work stands for
saved: Hook[Callable[[], None]] = Hook()

_next_batch: list[Callable[[Any, Callable[[Any], Any]], Any]] = [lambda iterator, real_next: real_next(iterator)]


def install() -> None:
    """Patch torch."""
    _watch_modules()
    _watch_backward()
    _watch_optimizers()
    _watch_loaders()
    _watch_saves()


def substitute_batches(next_batch: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
    """Have this function give each loader's batches. It gets the iterator, and the function that really does."""
    _next_batch[0] = next_batch


def patch(
    owner: Any, name: str, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None
) -> Any:
    """Wrap a function. `before` gets its arguments; `after` gets its result, and the positional ones."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if frames.is_compiling():
            return real(*args, **kwargs)
        if before:
            before(*args, **kwargs)
        result = real(*args, **kwargs)
        if after:
            after(result, *args)
        return result

    setattr(owner, name, patched)
    return patched


def _watch_saves() -> None:
    def before(_: object = None, f: object = None, *args: Any, filename: object = None, **kwargs: Any) -> None:
        save_starts.fire(filename or f)

    def after(*_: object) -> None:
        saved.fire()

    vars(torch)["save"] = patch(torch.serialization, "save", before, after)
    after_import("safetensors.torch", lambda module: patch(module, "save_file", before, after))


def _watch_modules() -> None:
    def on_registration(module: Module, *_: object) -> None:
        if not frames.is_compiling():
            module_made.fire(module)

    def before_train(module: Module, mode: bool = True) -> None:
        if module.training != mode:
            mode_changes.fire(module, mode)

    module_hooks.register_module_parameter_registration_hook(on_registration)
    module_hooks.register_module_module_registration_hook(on_registration)
    patch(Module, "__setstate__", after=lambda result, module, *_: module_made.fire(module))
    patch(Module, "train", before=before_train)


def _watch_backward() -> None:
    def before_forward(module: Module, args: Any) -> None:
        if frames.is_compiling():
            return
        if torch.is_grad_enabled():
            early_forward.fire(module, args)
        else:
            early_forward_without_gradients.fire(module)

    # A hook on all modules slows every call, and changes how some of them run.
    forward_hook = module_hooks.register_module_forward_pre_hook(before_forward)
    real_backward = torch.autograd.backward

    @functools.wraps(real_backward)
    def backward(*args: Any, **kwargs: Any) -> None:
        if frames.is_compiling() or torch._C._current_graph_task_id() != -1:  # checkpointing nests them
            real_backward(*args, **kwargs)
            return
        forward_hook.remove()
        backward_starts.fire()
        try:
            real_backward(*args, **kwargs)
        finally:
            backward_ends.fire()

    torch.autograd.backward = backward


class _StepCounter:
    """Turns the steps of optimizers into training steps."""

    def __init__(self) -> None:
        self._steps = 0
        self._leader: int | None = None  # the optimizer whose steps count: a GAN steps two in each training step
        self._others: set[int] = set()  # those that have stepped since it has
        self._pending: dict[int, Any] | None = None  # the optimizers of DeepSpeed's step, while one is under way

    def count(self, optimizer: Any) -> None:
        if self._pending is not None:
            self._pending[id(optimizer)] = optimizer
            return
        if self._leader not in (None, id(optimizer)) and id(optimizer) not in self._others:
            self._others.add(id(optimizer))
            return
        self._steps, self._leader, self._others = self._steps + 1, id(optimizer), set()
        step_ends.fire(self._steps, optimizer)

    def watch_deepspeed(self, module: Any) -> None:
        """ZeRO steps its optimizer once for each group or sub-group of weights, and then gathers them."""

        def before(*_: object, **__: object) -> None:
            self._pending = {}

        def after(*_: object) -> None:
            stepped, self._pending = self._pending or {}, None
            for optimizer in stepped.values():
                self.count(optimizer)

        patch(module.DeepSpeedEngine, "_take_model_step", before, after)


def _watch_optimizers() -> None:
    steps = _StepCounter()

    def before_step(optimizer: Any, *_: object) -> None:
        if not frames.is_compiling():
            optimizer_starts.fire(optimizer)

    @_disable_dynamo  # or a compiled optimizer would trace it
    def after_step(optimizer: Any, *_: object) -> None:
        optimizer_ends.fire(optimizer)
        steps.count(optimizer)

    after_import("deepspeed.runtime.engine", steps.watch_deepspeed)
    optimizer_hooks.register_optimizer_step_pre_hook(before_step)
    optimizer_hooks.register_optimizer_step_post_hook(after_step)
    for owner in (torch.optim.Optimizer, Module):
        patch(owner, "zero_grad", after=lambda *_: gradients_cleared.fire())


def _bracketed(real_fetch: Any) -> Any:
    @functools.wraps(real_fetch)
    def bracketed(fetcher: Any, *args: Any) -> Any:
        fetch_starts.fire(fetcher.dataset)
        try:
            return real_fetch(fetcher, *args)
        finally:
            fetch_ends.fire()

    return bracketed


def _watch_loaders() -> None:
    def after_start(_: object, iterator: Any, *__: object) -> None:
        epoch_starts.fire(iterator)

    real_next = _BaseDataLoaderIter.__next__
    _BaseDataLoaderIter.__next__ = lambda iterator: _next_batch[0](iterator, real_next)  # type: ignore[method-assign, assignment]
    patch(_BaseDataLoaderIter, "__init__", before=loader_starts.fire, after=after_start)
    patch(_BaseDataLoaderIter, "_reset", after=after_start)
    patch(_BaseDataLoaderIter, "__next__", before=batch_wanted.fire)
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        fetcher.fetch = _bracketed(fetcher.fetch)  # type: ignore[method-assign]
        patch(fetcher, "fetch", after=lambda batch, *_: batch_fetched.fire(batch))
