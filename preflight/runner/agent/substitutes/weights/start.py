"""Puts the counting of weights in place."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from ... import dispatch, frames, memory
from ...observers import unfilled
from ...tensors import is_whole
from .. import blanks
from ..values import shadows
from ..values.doubt import Doubt
from . import missing, safetensors_files, torch_files
from .counting import Counting

MOST_INVENTED_BYTES = 512 * blanks.MiB

_invented_bytes = 0


def install(doubt: Doubt) -> None:
    """Count weights from now on. `doubt` hears of each blank value that reaches Python."""

    def substitute(runner: dispatch.Runner) -> dispatch.Runner:
        counting = Counting(runner, doubt)

        def on_parameter(module: object, name: str, weight: Any) -> None:
            if not frames.is_compiling() and weight is not None and not torch.nn.parameter.is_lazy(weight):
                counting.adopt(weight)

        register_module_parameter_registration_hook(on_parameter)
        return counting

    memory.counted_bytes = blanks.ledger.counted
    unfilled.counted_elsewhere += [blanks.block_of, blanks.is_pinned]
    os.register_at_fork(after_in_child=blanks.ledger.after_fork)
    dispatch.substitute(substitute)
    for name in ("resize_", "_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(torch.UntypedStorage, name, _moving(getattr(torch.UntypedStorage, name)))
    for name in ("numpy", "tolist"):
        setattr(torch.Tensor, name, _exposing(getattr(torch.Tensor, name), doubt))
    torch_files.install()
    safetensors_files.install()
    missing.install()


def _moving(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def move(storage: Any, *args: Any, **kwargs: Any) -> Any:
        if frames.is_compiling() or not blanks.storage_block(storage):
            return real(storage, *args, **kwargs)
        before = storage.data_ptr()
        result = real(storage, *args, **kwargs)
        if storage.data_ptr() != before:
            blanks.after_move(storage)
        return result

    return move


def _exposing(real: Callable[..., Any], doubt: Doubt) -> Callable[..., Any]:
    """Wrap a method that shows a tensor's bytes to code whose reads and writes we cannot see."""

    @functools.wraps(real)
    def expose(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not frames.is_compiling() and not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            if blanks.is_blank(tensor):
                doubt.note_read(tensor, None)
                _give_invented_values(tensor)
            elif blanks.is_in_ram(tensor):
                blanks.hold_zeros(tensor)
        return real(tensor, *args, **kwargs)

    return expose


def _give_invented_values(tensor: torch.Tensor) -> None:
    """A metric may die of a picture that is all zeros. A model's weights would fill the RAM, hence the budget."""
    global _invented_bytes
    block = blanks.block_of(tensor)
    is_plain_floats = tensor.is_floating_point() and not tensor.requires_grad and is_whole(tensor)
    if block and block.is_untouched and is_plain_floats and _invented_bytes + tensor.nbytes <= MOST_INVENTED_BYTES:
        _invented_bytes += tensor.nbytes
        tensor.copy_(shadows.invent(tensor))
        blanks.taint(tensor).note_write(0, tensor.nbytes, is_real=True)
