"""Sets the virtual GPU up in this process, and reports what happened on it."""

from __future__ import annotations

import ctypes
import re
from typing import Any

import torch

from ...events import DeviceState
from .. import blame, dispatch, frames, hooks, source
from ..channel import local_rank
from ..observers.gpu import roles
from ..tensors import tensors_in
from . import generation, kernels, library
from .values import shadows
from .values.computing import Values
from .values.doubt import Doubt
from .values.indices import IndexChecker
from .values.recipes import Recipes
from .weights import start as weights

MOST_METRICS = 1024  # elements

_C: Any = torch._C


class Events:
    """What happens on the card, apart from single values."""

    def __init__(self) -> None:
        self.ran_out_at: str | None = None
        self.catches_out_of_memory = False
        self.overflows = ctypes.c_int()  # the library's live count
        self._received: list[torch.Tensor] = []
        self._has_trained = False

    def after_operator(self, call: dispatch.Call, result: Any) -> None:
        """Note where the card first ran out of memory."""
        if self.overflows.value and not self.ran_out_at:
            self.ran_out_at = frames.running_line() or "unknown"
            self.catches_out_of_memory = source.catches_out_of_memory()

    def before_collective(self, call: dispatch.Call) -> None:
        """Note the tensors that other ranks would write to. Rank 0 is the one that broadcasts."""
        if local_rank() or "broadcast" not in call.func._schema.name:
            self._received = [tensor for tensor in tensors_in(call.args[0]) if tensor.layout == torch.strided]

    def carries_values(self, call: dispatch.Call) -> bool:
        """Say whether a collective moves anything but weights or gradients, whose values it then leaves unknown."""
        tensors = list(tensors_in(call.args))
        if call.func.namespace != "c10d" or all(tensor.numel() <= MOST_METRICS for tensor in tensors):
            return True
        if not all(map(_is_unknown_floats, tensors)):
            return True
        for tensor in self._received:
            shadows.forget(tensor)
        return False

    def after_collective(self) -> None:
        """They now hold this rank's values in place of theirs."""
        while self._received:
            shadows.distrust(self._received.pop().untyped_storage())

    def before_training(self, *_: object) -> None:
        """Forget the large weights. What follows from them is too much work, and the room is needed for batches."""
        if self._has_trained:
            return
        for module in roles.modules():
            for weight in module._parameters.values():
                if type(weight) is torch.nn.Parameter and weight.is_cuda and weight.layout == torch.strided:
                    shadows.forget_if_large(weight.untyped_storage())

    def before_backward(self) -> None:
        """Look at the weights for the last time."""
        self.before_training()
        self._has_trained = True


def _is_unknown_floats(tensor: torch.Tensor) -> bool:
    is_dense = tensor.is_cuda and tensor.layout == torch.strided
    return is_dense and tensor.is_floating_point() and not shadows.is_true(tensor)


_events = Events()
_recipes = Recipes()
_doubt = Doubt(_recipes)
_indices = IndexChecker(_recipes, _doubt)


def is_present() -> bool:
    """Whether this torch runs on the virtual GPU. It does not start CUDA."""
    cuda = torch.version.cuda
    return library.is_loaded() and cuda is not None and int(cuda.split(".")[0]) >= 12


def install() -> None:
    """Give the virtual GPU values from now on."""
    torch.set_num_threads(1)  # values are small, and on a busy machine OpenMP's threads take longer than the work
    library.set_built_for([int(number) for number in re.findall(r"_(\d+)", _C._cuda_getArchFlags() or "")])
    _events.overflows = library.overflows()
    dispatch.substitute(lambda _: Values(_recipes, _doubt, _indices))
    weights.install(_doubt)
    generation.install(_doubt)
    kernels.install()
    dispatch.operator_ran.connect(_events.after_operator)
    dispatch.collective_starts.connect(_events.before_collective)
    dispatch.follow_collectives_if(_events.carries_values)
    dispatch.collective_ends.connect(_events.after_collective)
    hooks.loader_starts.connect(_events.before_training)
    hooks.backward_starts.connect(_events.before_backward)
    hooks.step_ends.connect(blame.acquit)
    for listener in (_recipes.tidy, _doubt.next_batch):
        hooks.step_ends.connect(listener)
        hooks.batch_wanted.connect(listener)
    dispatch.install()


def report() -> DeviceState:
    """Return what only the virtual GPU knows about the run so far."""
    return DeviceState(
        host_bytes=library.untouched_host_bytes(),
        resident_bytes=shadows.resident_bytes(),
        ran_out=bool(library.overflows().value),
        ran_out_at=_events.ran_out_at,
        catches_out_of_memory=_events.catches_out_of_memory,
        invented_reads=tuple(_doubt.reads),
        early_invented_reads=tuple(line for line, is_early in _doubt.reads.items() if is_early),
        invented_shape_at=_doubt.shape_at,
        has_guessed_sizes=_doubt.has_guessed_sizes,
        may_vanish=None if _doubt.is_all_in_doubt else _doubt.most_less,
        may_grow=_doubt.most_more,
        unbounded_at=_doubt.unbounded_at,
        bad_index=_indices.found,
    )
