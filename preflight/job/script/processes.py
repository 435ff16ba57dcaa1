"""How a script starts its ranks and its loader's workers, and whether it touches CUDA before it forks."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from preflight.job.resolve import default_start_method
from preflight.job.script.builder import ScriptBuilder
from preflight.job.script.devices import NVML_CHECK, needs_cuda, starts_cuda
from preflight.job.script.evaluation.names import LocalFunction
from preflight.job.script.evaluation.trace import LibraryCall, ScriptTrace
from preflight.job.script.evaluation.values import CERTAIN, LIKELY, POSSIBLE, UNKNOWN, External, Value
from preflight.job.script.loaders import LOADERS
from preflight.job.script.start import Topology
from preflight.records.job import Job
from preflight.records.keys import START_METHODS
from preflight.records.machine import Machine
from preflight.records.settings import Origin, Setting

PYTHONS_DEFAULT, NOT_KNOWN = "default", "unknown"  # start methods, besides the three that have names

_LIGHTNING = {"ddp_fork": "fork", "ddp_notebook": "fork", "ddp_spawn": "spawn"}
_ANY_COUNTS = Topology(gpus=101, world=103)  # they tell which of the two a formula returns


class _RankStart(NamedTuple):
    call: LibraryCall
    method: str
    ranks: Value | None
    uses_cuda: bool  # the children are seen to


def read_processes(builder: ScriptBuilder, text: str, has_launcher: bool) -> str | None:
    """Read how ranks and workers start. Return the line that touches CUDA before ranks are forked."""
    trace = builder.trace
    chosen = next(iter(trace.named("set_start_method")), None)
    _read_workers(builder, chosen)
    starts = [start for call in trace.calls if call.certainty >= POSSIBLE and (start := _start_of(call, chosen, trace))]
    start = max(starts, key=lambda start: start.call.certainty, default=None)
    if start is None:
        return None
    call, may_fork = start.call, start.method in ("fork", PYTHONS_DEFAULT)
    if has_launcher and not (call.certainty == CERTAIN and may_fork):
        return None  # under a launcher, a script's own way to start ranks is mostly a branch that is not taken
    if not has_launcher and (count := _count_of(start.ranks)):
        builder.show("launch.nproc", count, call, is_sure=False)
    touch = _first_touch(trace, call, asks_nvml=builder.scope.variable(NVML_CHECK) == "1" or NVML_CHECK in text)
    is_sure = call.certainty == CERTAIN and (not touch or (touch.certainty == CERTAIN and start.uses_cuda))
    _state_method(builder, start, "stated" if is_sure else "guessed")
    if not touch or not may_fork:
        return None
    shown = touch.name if touch.name.startswith("import ") else f"{touch.name.rpartition(')')[2].lstrip('.')}()"
    return f"{touch.place}: {shown}"


def _state_method(builder: ScriptBuilder, start: _RankStart, origin: Origin) -> None:
    place = start.call.place

    def follow_python(job: Job, machine: Machine) -> Mapping[str, Setting]:
        source = place.with_remark("Python's default")
        return {"launch.start_method": Setting(default_start_method(machine), origin, source)}

    if start.method == PYTHONS_DEFAULT:
        builder.rules.append(follow_python)
    elif start.method != NOT_KNOWN:
        builder.put("launch.start_method", start.method, place, origin)
        if "loader.start_method" not in builder.settings:
            builder.put("loader.start_method", start.method, place.with_remark("as its ranks"), origin)


def _first_touch(trace: ScriptTrace, start: LibraryCall, asks_nvml: bool) -> LibraryCall | None:
    before = trace.calls[: trace.calls.index(start)]
    touches = [
        call for call in before if not call.started_by and call.certainty >= POSSIBLE and starts_cuda(call, asks_nvml)
    ]
    return max(touches, key=lambda call: call.certainty == CERTAIN, default=None)


def _method(value: Value | None, otherwise: str) -> str:
    """Return the start method of a name such as "spawn", or of `get_context("spawn")`."""
    if value and isinstance(value.held, External) and value.held.call and value.held.call.last_name == "get_context":
        value = value.held.call.argument("method", 0)
    if value is None or value.held is None:
        return otherwise
    return value.held if value.held in START_METHODS else NOT_KNOWN


def _start_of(call: LibraryCall, chosen: LibraryCall | None, trace: ScriptTrace) -> _RankStart | None:
    if call.last_name in ("spawn", "start_processes") and call.name.startswith("torch.multiprocessing."):
        method = _method(call.argument("start_method", 5), "spawn") if call.last_name != "spawn" else "spawn"
        return _RankStart(call, method, call.argument("nprocs", 2), _child_uses_cuda(call, trace))
    if call.last_name == "notebook_launcher":
        return _RankStart(call, "fork", call.argument("num_processes", 2), uses_cuda=True)
    if call.last_name == "Trainer" and (strategy := call.constant("strategy")) in _LIGHTNING:
        return _RankStart(call, _LIGHTNING[strategy], call.argument("devices"), uses_cuda=False)
    if call.last_name != "Process" or "multiprocessing" not in call.name:
        return None
    uses_cuda = _child_uses_cuda(call, trace)
    if not uses_cuda and not _takes_a_rank(call.argument("target", 1) or UNKNOWN):
        return None  # a harmless helper
    method = _method(chosen.argument("method", 0), NOT_KNOWN) if chosen else PYTHONS_DEFAULT
    return _RankStart(call, _method(call.receiver, method) if "()" in call.name else method, None, uses_cuda)


def _takes_a_rank(worker: Value) -> bool:
    parameters = worker.held.node.args.args if isinstance(worker.held, LocalFunction) else []
    return any(re.search("rank|gpu", parameter.arg) for parameter in parameters)


def _child_uses_cuda(start: LibraryCall, trace: ScriptTrace) -> bool:
    return any(call.started_by is start and needs_cuda(call) for call in trace.calls)


def _count_of(ranks: Value | None) -> int | str | None:
    if ranks is None or type(ranks.held) is not int:
        return None
    try:
        if ranks.formula and ranks.formula(_ANY_COUNTS) == _ANY_COUNTS.gpus:
            return "auto"
    except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError):
        return None
    return ranks.held if 0 < ranks.held < 2**16 else None


def _read_workers(builder: ScriptBuilder, chosen: LibraryCall | None) -> None:
    asked = [(call, call.keywords.get("multiprocessing_context")) for call in builder.trace.named(*LOADERS)]
    asked += [(call, call.keywords.get("dataloader_multiprocessing_context")) for call in builder.trace.calls]
    asked += [(chosen, chosen.argument("method", 0))] if chosen else []
    for call, value in asked:
        if value and (method := _method(value, NOT_KNOWN)) != NOT_KNOWN:
            builder.show("loader.start_method", method, call, value.certainty == CERTAIN)
            return


def unguarded_start(trace: ScriptTrace) -> LibraryCall | None:
    """Return the call that starts processes whenever the script is imported, as a spawned child does."""
    for call in trace.calls:
        if not call.is_guarded and call.must_work and not call.started_by and _starts_processes(call, trace):
            return call
    return None


def _starts_processes(call: LibraryCall, trace: ScriptTrace) -> bool:
    if "multiprocessing" in call.name and "dummy" not in call.name and "get_context" not in call.name:
        return call.last_name in ("spawn", "Pool") or call.name.endswith("Process().start")
    if call.last_name == "train" and call.library in ("transformers", "trl"):
        return any(_is_above_zero(one.keywords.get("dataloader_num_workers")) for one in trace.calls)
    if call.name not in ("iter", "enumerate") and not (call.last_name == "fit" and "lightning" in call.library):
        return False
    given = (value.held for value in (*call.positional, *call.keywords.values()) if value.certainty >= LIKELY)
    loaders = [held.call for held in given if isinstance(held, External) and held.name.endswith("DataLoader()")]
    return any(loader.certainty == CERTAIN and _is_above_zero(loader.argument("num_workers", 5)) for loader in loaders)


def _is_above_zero(count: Value | None) -> bool:
    return count is not None and count.certainty == CERTAIN and isinstance(count.held, int) and count.held > 0
