"""torch's two ways to start ranks, cut down to the watched ones on this machine.

torchrun, accelerate and the frameworks above them all end in one of these. A launcher that starts its ranks itself,
as DeepSpeed's and Lightning's do, needs nothing here: each rank finds its number in `LOCAL_RANK`.
"""

from __future__ import annotations

import json
import os
import sys
from functools import partial
from typing import Any, Callable, NoReturn

from ..events import RamCounted
from . import frames, ranks
from .channel import send
from .imports import after_import
from .memory import anonymous_bytes
from .observers import errors

COMMANDS = ("torchrun", "accelerate", "accelerate-launch")


def install() -> None:
    """Follow both, if the script comes to import them."""
    after_import("torch.distributed.launcher.api", _follow_torchrun)
    after_import("torch.multiprocessing.spawn", _follow_spawn)


def _follow_torchrun(api: Any) -> None:
    """Its rendezvous is left out, which would wait for the other nodes and could disturb a running job's."""

    def launch_agent(config: Any, entrypoint: Any, args: list[Any], **options: Any) -> dict[int, Any]:
        nproc, nnodes = config.nproc_per_node, config.max_nodes
        if callable(entrypoint):
            rank_main = partial(_call_as_rank, entrypoint, nproc, nnodes)
            sys.modules["torch.multiprocessing"].start_processes(
                rank_main, args, nproc, start_method=config.start_method
            )
            return {0: None}
        command = [entrypoint, *(str(word) for word in args)]
        if _only_waits():
            _start_without_torch(command, nproc, nnodes)
        if code := ranks.run(command, "torchrun", nproc, nnodes):
            raise SystemExit(code)
        return {0: None}

    api.launch_agent = launch_agent


def _only_waits() -> bool:
    """Whether this is torch's or accelerate's own command, which has nothing left to do once its ranks have ended."""
    callers = [frames.short(frame.f_code.co_filename) for frame in frames.own_frames()]
    return all(path.startswith("accelerate/") or os.path.basename(path) in COMMANDS for path in callers)


def _start_without_torch(command: list[str], nproc: int, nnodes: int) -> NoReturn:
    """Replace this process with a bare Python, so that the RAM of its imports is counted and not held."""
    sys.stdout.flush()
    sys.stderr.flush()
    code = f"import sys; sys.modules[{__name__!r}].start_ranks(*sys.argv[1:])"
    os.execv(sys.executable, [sys.executable, "-c", code, json.dumps([nproc, nnodes, anonymous_bytes()]), *command])


def start_ranks(numbers: str, *command: str) -> NoReturn:
    """Carry on where `_start_without_torch` left off."""
    nproc, nnodes, ram_bytes = json.loads(numbers)
    sys.path[:] = filter(None, sys.path)  # the user's files must not hide the standard library's
    send(RamCounted(max(ram_bytes - anonymous_bytes(), 0), ram_bytes, None))
    sys.exit(ranks.run(command, "torchrun", nproc, nnodes))


def _call_as_rank(entrypoint: Callable[..., Any], nproc: int, nnodes: int, rank: int, *args: Any) -> None:
    os.environ.update(ranks.variables("torchrun", rank, nproc, nnodes))
    entrypoint(*args)


def _follow_spawn(spawn: Any) -> None:
    real = spawn.start_processes

    def start_processes(
        fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, daemon: bool = False, start_method: str = "spawn"
    ) -> Any:
        watched = ranks.become_launcher(max(nprocs, 1), start_method=start_method)
        return real(partial(_run_rank, fn, start_method, watched), args, len(watched), join, daemon, start_method)

    spawn.start_processes = start_processes


def _run_rank(rank_main: Callable[..., Any], start_method: str, watched: list[int], index: int, *args: Any) -> None:
    rank = watched[index]
    ranks.join(rank, watched[-1] + 1, anonymous_bytes() if start_method == "fork" else 0)
    try:
        rank_main(rank, *args)
    except Exception as error:
        errors.report(error)
        raise
    finally:
        ranks.end()
