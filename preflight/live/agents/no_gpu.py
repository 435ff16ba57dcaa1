"""On a machine without a GPU, the CPU stands in for the one that the script asks for."""

from __future__ import annotations

import glob
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode

REPORT_EVERY_BYTES = 4 * 2**20


def install(send: Callable[[Any], None]) -> None:
    # `torch.cuda.is_available()` would start the driver before the script has chosen its devices or forked.
    has_device = any(glob.glob(pattern) for pattern in ("/dev/nvidia[0-9]*", "/dev/dxg", "/dev/kfd", "/dev/nvgpu"))
    if has_device and torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return
    stand_in = StandIn(send)
    stand_in.__enter__()  # type: ignore[no-untyped-call]
    vars(torch.cuda).update(
        set_device=lambda device: stand_in.took(0),
        current_device=lambda: 0,
        synchronize=lambda device=None: None,
    )
    torch.serialization.register_package(0, lambda storage: None, stand_in.restore)
    batch_norm: Any = torch.nn.SyncBatchNorm
    batch_norm.convert_sync_batchnorm = staticmethod(lambda module, process_group=None: module)
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    real_init = ddp.__init__

    def init(self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kw: Any) -> None:
        real_init(self, module, None, None, *args, **kw)

    ddp.__init__ = init


def is_cuda(device: object) -> bool:
    return type(device) is int or (isinstance(device, (str, torch.device)) and str(device).startswith("cuda"))


class StandIn(TorchFunctionMode):
    """Keeps tensors on the CPU, and counts the bytes that were meant for the GPU."""

    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send = send
        self._moved = 0
        self._reported = -REPORT_EVERY_BYTES

    def took(self, size: int) -> None:
        self._moved += size
        if self._moved - self._reported >= REPORT_EVERY_BYTES:
            self._reported = self._moved
            self._send({"moved_bytes": self._moved})

    def restore(self, storage: Any, location: str) -> Any:
        """For `torch.load`."""
        if not is_cuda(location):
            return None
        self.took(storage.nbytes())
        return storage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.cuda:
            result = args[0]
        elif func is torch.Tensor.to and len(args) > 1 and is_cuda(args[1]):
            result = func(args[0], "cpu", *args[2:], **kwargs)
        elif is_cuda(kwargs.get("device")):
            result = func(*args, **{**kwargs, "device": "cpu"})
        else:
            return func(*args, **kwargs)
        self.took(result.numel() * result.element_size() if isinstance(result, torch.Tensor) else 0)
        return result
