"""The tests of `--live`: `python agent.py FOLDER`. The folder holds the test's name and arguments, and gets its result.

A process runs one test and sends one result, unless it crashes or hangs first. It runs in the job's interpreter, where
preflight may not be installed, so it needs only Python 3.8 and torch.
"""

from __future__ import annotations

import contextlib
import faulthandler
import glob
import importlib
import json
import multiprocessing
import os
import signal
import sys
from datetime import timedelta
from typing import Any, Callable

SIDE = 256  # sums of this many of -1, 0 and 1 are exact in float16 and TF32, so a product is right or wrong
VALUES = 2**18  # 1 MiB of float32: large enough to pass through NCCL's buffers
BATCHES = 4
PR_SET_PDEATHSIG = 1


class WrongAnswer(Exception):
    """The test ran, and its result was wrong."""


def main(folder: str) -> None:
    """Run one test and send its result."""
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]  # or our names would hide the user's
    leave_nothing_behind()
    with open(os.path.join(folder, "argument"), encoding="utf-8") as file:
        argument = json.load(file)
    faulthandler.enable(all_threads=False)
    try:
        result = {"state": "ok", **TESTS[argument["test"]](**argument["with"])}
    except WrongAnswer as error:
        result = {"state": "wrong", "message": str(error)}
    except BaseException as error:  # a module may call sys.exit
        result = {"state": "error", "message": f"{type(error).__name__}: {error}"}
    with open(os.path.join(folder, "results"), "ab", buffering=0) as results:
        results.write(json.dumps(result).encode() + b"\n")


def leave_nothing_behind() -> None:
    """No core file after a crash, and no orphan if preflight itself is killed."""
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def imports(module: str, folders: list[str]) -> dict[str, Any]:
    """Import a module as the job would."""
    sys.path[:0] = folders  # as for the job's script, which may have its extensions built beside it
    importlib.import_module("torch")  # extensions expect its libraries to be loaded
    version = getattr(importlib.import_module(module), "__version__", "")
    return {"message": f"{module} {version}".strip()}


def gpu(number: int) -> dict[str, Any]:
    """Multiply on one GPU."""
    import torch

    torch.cuda.init()  # type: ignore[no-untyped-call]
    count = torch.cuda.device_count()
    if number >= count:
        return {"state": "skipped", "message": f"torch sees only {count}"}
    multiply(f"cuda:{number}")
    return {"message": torch.cuda.get_device_name(number), "gpus": count}


def multiply(device: str) -> None:
    """Compare two products on this device with the CPU's."""
    import torch

    left, right = torch.randint(-1, 2, (2, SIDE, SIDE), generator=torch.Generator().manual_seed(0)).float()
    for dtype in (torch.float32, torch.float16):
        product = (left.to(device).to(dtype) @ right.to(device).to(dtype)).float().cpu()
        wrong = int((product != left @ right).sum())
        if wrong:
            raise WrongAnswer(f"{wrong:,} of {SIDE * SIDE:,} values of a {dtype} product are wrong")


def allreduce(
    backend: str, rank: int, local_rank: int, world_size: int, store: dict[str, Any], seconds: float
) -> dict[str, Any]:
    """Join the other ranks, and check a sum over all of them."""
    import torch
    import torch.distributed as dist

    patience = timedelta(seconds=2 * seconds)  # our parent's limit ends a hang, and shows where it was
    if "file" in store:
        meeting: dist.Store = dist.FileStore(store["file"], world_size)
    else:
        meeting = dist.PrefixStore(store["prefix"], dist.TCPStore(store["host"], store["port"], timeout=patience))
    if backend == "nccl":
        torch.cuda.set_device(local_rank)
    dist.init_process_group(backend, store=meeting, rank=rank, world_size=world_size, timeout=patience)
    share = rank % 16 + 1  # small, so that the sum over any world is exact
    values = torch.full((VALUES,), float(share), device="cuda" if backend == "nccl" else "cpu")
    dist.all_reduce(values)
    wrong = int((values != sum(other % 16 + 1 for other in range(world_size))).sum())
    if wrong:
        raise WrongAnswer(f"{wrong:,} of {VALUES:,} summed values are wrong")
    meeting.set(f"summed/{rank}", "")  # a rank that left early would break the others' connections
    meeting.wait([f"summed/{other}" for other in range(world_size)], patience)
    return {}


class Numbered:
    """A dataset whose samples hold their own number."""

    def __len__(self) -> int:
        return BATCHES

    def __getitem__(self, number: int) -> Any:
        import torch

        return torch.full((VALUES,), float(number))


def loader(start_method: str) -> dict[str, Any]:
    """Check the batches that one DataLoader worker delivers."""
    from torch.utils.data import DataLoader

    dataset: Any = Numbered()
    earlier = set(glob.glob("/dev/shm/torch_*"))
    batches = iter(DataLoader(dataset, num_workers=1, multiprocessing_context=start_method))
    workers = multiprocessing.active_children()
    try:
        for number, batch in enumerate(batches):
            if not batch.eq(number).all():
                raise WrongAnswer(f"batch {number} arrived with other values than the worker sent")
    finally:
        for worker in workers:
            worker.terminate()  # a DataLoader worker takes this from its parent as a request to leave
            worker.join()
            for path in set(glob.glob(f"/dev/shm/torch_{worker.pid}_*")) - earlier:
                os.unlink(path)  # torch leaves behind the files that it could not fill
    return {}


TESTS: dict[str, Callable[..., dict[str, Any]]] = {
    "imports": imports,
    "gpu": gpu,
    "allreduce": allreduce,
    "loader": loader,
}

if __name__ == "__main__":
    main(sys.argv[1])
