"""On a machine without a GPU, the CPU stands in for the one that the script asks for."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...events import TensorsMoved
from ..channel import send
from ..tensors import is_plain, tensor_bytes

REPORT_EVERY_BYTES = 4 * 2**20


def install() -> StandIn:
    """Answer the script's requests for a GPU with the CPU from now on."""
    stand_in = StandIn()
    stand_in.__enter__()  # type: ignore[no-untyped-call]
    vars(torch.cuda).update(
        set_device=lambda device: stand_in.report(),
        current_device=lambda: 0,
        synchronize=lambda device=None: None,
    )
    torch.serialization.register_package(0, lambda storage: None, stand_in.restore)
    batch_norm: Any = torch.nn.SyncBatchNorm
    batch_norm.convert_sync_batchnorm = staticmethod(lambda module, process_group=None: module)
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    real_init = ddp.__init__

    def init(self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kw: Any) -> None:
        if stand_in.held:  # its buckets would be on the GPU too
            stand_in.hold(id(self), tensor_bytes([weight for weight in module.parameters() if weight.requires_grad]))
        real_init(self, module, None, None, *args, **kw)

    ddp.__init__ = init
    return stand_in


def is_cuda(device: object) -> bool:
    """Say whether torch would take this value for a GPU."""
    return type(device) is int or (isinstance(device, (str, torch.device)) and str(device).startswith("cuda"))


class StandIn(TorchFunctionMode):
    """Makes a copy on the CPU where the script asks for one on the GPU, and counts the bytes of those copies."""

    def __init__(self) -> None:
        self.held: dict[int, int] = {}  # bytes by address
        self._moved = 0
        self._reported = -REPORT_EVERY_BYTES

    def report(self, coming: int = 0) -> None:
        """A copy is announced before it is made, so that it is never taken for RAM."""
        if abs(self._moved + coming - self._reported) >= REPORT_EVERY_BYTES:
            self._reported = self._moved + coming
            send(TensorsMoved(self._reported))

    def hold(self, address: int, size: int) -> None:
        """Count these bytes as the GPU's."""
        self._moved += size - self.held.get(address, 0)
        self.held[address] = size
        self.report()

    def _release(self, address: int) -> None:
        self._moved -= self.held.pop(address, 0)
        self.report()

    def _hold_storage(self, storage: Any) -> None:
        self.hold(storage.data_ptr(), storage.nbytes())
        weakref.finalize(storage, self._release, storage.data_ptr()).atexit = False

    def restore(self, storage: Any, location: str) -> Any:
        """For `torch.load`."""
        if not is_cuda(location):
            return None
        self._hold_storage(storage)
        return storage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.cuda:
            return self._copy(args[0], (), {})
        if func is torch.Tensor.to and len(args) > 1 and is_cuda(args[1]):
            return self._copy(args[0], args[2:], kwargs)
        if not is_cuda(kwargs.get("device")):
            return func(*args, **kwargs)
        if func is torch.Tensor.to:
            return self._copy(args[0], (), {name: value for name, value in kwargs.items() if name != "device"})
        with contextlib.suppress(Exception):  # not every function takes the meta device
            self.report(tensor_bytes(func(*args, **{**kwargs, "device": "meta"})))
        return self._held(func(*args, **{**kwargs, "device": "cpu"}))

    def _copy(self, tensor: Any, args: Any, kwargs: Any) -> Any:
        if not is_plain(tensor) or tensor.untyped_storage().data_ptr() in self.held:
            return tensor.to("cpu", *args, **kwargs)
        self.report(tensor_bytes(tensor))
        result = tensor.to("cpu", *args, **kwargs)
        return self._held(result.clone() if result is tensor else result)

    def _held(self, result: Any) -> Any:
        if is_plain(result):
            self._hold_storage(result.untyped_storage())
        return result
