"""What a few functions of Python and of libraries return, or go on to call."""

import math
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from preflight.job.script.evaluation import methods, signatures
from preflight.job.script.evaluation.names import Imported, LocalClass, LocalFunction, Parent, Partial
from preflight.job.script.evaluation.parsers import DeclaredParser
from preflight.job.script.evaluation.signatures import DataclassParser
from preflight.job.script.evaluation.state import CallArguments, ScriptState
from preflight.job.script.evaluation.trace import LibraryCall
from preflight.job.script.evaluation.values import (
    CERTAIN,
    LIKELY,
    NONE,
    UNKNOWN,
    External,
    Instance,
    Items,
    Table,
    Value,
    blur,
    computed,
    update,
)

Model = Callable[[ScriptState, LibraryCall], Value | None]

RANK = Value(0, LIKELY)  # the first rank stands for them all

_PURE: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (int, float, str, bool, min, max, len, abs)},
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    **{f"os.path.{name}": getattr(os.path, name) for name in ("join", "dirname", "basename")},
}
_PROCESSES = (
    r"torch\.multiprocessing\.(spawn\.)?(spawn|start_processes)|.*\.notebook_launcher|.*multiprocessing.*\.Process"
)


def result_of(state: ScriptState, call: LibraryCall) -> Value | None:
    """Return what a library's call gives, or None if we know only its name."""
    if call.name in _PURE:
        if call.keywords or call.has_more:
            return UNKNOWN
        result = computed(_PURE[call.name], *call.positional)
        is_conversion = call.name in ("int", "str") and len(call.positional) == 1
        return result._replace(flag=call.positional[0].flag) if is_conversion else result
    if model := _MODELS.get(call.name) or _MODELS.get(f"*.{call.last_name}"):
        return model(state, call)
    if re.fullmatch(_PROCESSES, call.name):
        _start_process(state, call)
        return Value(External(f"{call.name}()", call))
    return None


def _first(call: LibraryCall) -> Value:
    return call.positional[0] if call.positional else UNKNOWN


def _same(state: ScriptState, call: LibraryCall) -> Value | None:
    """`tqdm(loader)` and `enumerate(loader)` stand for the loader."""
    return _first(call) if isinstance(_first(call).held, External) else UNKNOWN


def _dict(state: ScriptState, call: LibraryCall) -> Value:
    table = Table()
    for other in (*call.positional, Value(Table(call.keywords, call.has_more))):
        update(table, other, CERTAIN)
    return Value(table)


def _namespace(state: ScriptState, call: LibraryCall) -> Value:
    return Value(Instance(Table(call.keywords, call.has_more)))


def _vars(state: ScriptState, call: LibraryCall) -> Value:
    return state.attribute(_first(call), "__dict__") if call.positional else Value(state.frame.names)


def _getattr(state: ScriptState, call: LibraryCall) -> Value:
    holder, name, default = (*call.positional, UNKNOWN, UNKNOWN, UNKNOWN)[:3]
    if isinstance(holder.held, DeclaredParser) or not isinstance(name.held, str):
        blur(holder)  # it may be a method, which changes the holder
        return UNKNOWN
    if isinstance(holder.held, Instance) and holder.held.of_class is None:
        return methods.entry_or(state.attribute(holder, "__dict__"), name, default)
    found = state.attribute(holder, name.held).at_most(name.certainty)
    return found._replace(flag=found.flag or name.flag)


def _setattr(state: ScriptState, call: LibraryCall) -> Value:
    holder, name, value = (*call.positional, UNKNOWN, UNKNOWN, UNKNOWN)[:3]
    table = state.attribute(holder, "__dict__")
    if isinstance(table.held, Table):
        state.set_entry(table, name, value)
    elif isinstance(holder.held, External) and holder.held.call:
        holder.held.call.has_more = True
    else:
        state.note_unseen()
    return NONE


def _copy(state: ScriptState, call: LibraryCall) -> Value | None:
    original = _first(call)
    if isinstance(held := original.held, Instance) and not isinstance(held.of_class, Imported):
        return original._replace(held=held._replace(attributes=Table(held.attributes.known(), held.attributes.is_open)))
    return UNKNOWN


def _super(state: ScriptState, call: LibraryCall) -> Value:
    method = state.frame.function
    instance = call.positional[1] if len(call.positional) > 1 else method and method.receiver
    if not method or not instance or not isinstance(instance.held, Instance):
        blur(*state.frame.names.known().values())  # the base's method gets an object that we cannot name
        return UNKNOWN
    ancestry = instance.held.of_class.ancestry() if isinstance(instance.held.of_class, LocalClass) else []
    owners = [index for index, one in enumerate(ancestry) if method.node in one.node.body]
    return Value(Parent(instance, ancestry[owners[0] + 1 :])) if owners else UNKNOWN


def _exit(state: ScriptState, call: LibraryCall) -> Value:
    state.may_have_exited = True
    return UNKNOWN


def _exec(state: ScriptState, call: LibraryCall) -> Value:
    signatures.configure_globals(state)
    return NONE


def _getenv(state: ScriptState, call: LibraryCall) -> Value:
    return methods.entry_or(Value(state.environ), _first(call), call.argument("default", 1) or NONE)


def _partial(state: ScriptState, call: LibraryCall) -> Value:
    return Value(Partial(_first(call), call.positional[1:], dict(call.keywords), call.has_more))


def _field(state: ScriptState, call: LibraryCall) -> Value:
    factory = call.keywords.get("default_factory")
    return call.keywords.get("default") or (state.call(factory, CallArguments()) if factory else UNKNOWN)


def _argument_parser(state: ScriptState, call: LibraryCall) -> Value:
    parser = DeclaredParser(takes_prefixes=call.argument("allow_abbrev") != Value(False))
    changes_syntax = {"prefix_chars", "fromfile_prefix_chars", "argument_default", "exit_on_error"}.intersection(
        call.keywords
    )
    parser.is_open = call.has_more or bool(changes_syntax) or len(call.positional) > 3
    parents = call.keywords.get("parents", Value(Items([])))
    parser.is_open |= not isinstance(parents.held, Items) or parents.held.is_open or parents.certainty < CERTAIN
    for parent in parents.held.values if isinstance(parents.held, Items) else ():
        if isinstance(parent.held, DeclaredParser):
            parser.inherit(parent.held)
        parser.is_open |= not isinstance(parent.held, DeclaredParser) or parent.certainty < CERTAIN
    return Value(parser)


def _dataclass_parser(state: ScriptState, call: LibraryCall) -> Value:
    classes = call.argument("dataclass_types", 0) or UNKNOWN
    return Value(DataclassParser(tuple(classes.held.values) if isinstance(classes.held, Items) else (classes,), []))


def _command_line_of(state: ScriptState, call: LibraryCall) -> Value:
    return signatures.parse_into(state, call.keywords.get("config_class") or _first(call))


def _device(state: ScriptState, call: LibraryCall) -> Value:
    """A device is held as its name: `cuda:0`."""
    if len(call.positional) > 1:
        return computed("{}:{}".format, *call.positional[:2])
    device = call.argument("type", 0) or UNKNOWN
    return computed("cuda:{}".format, device) if isinstance(device.held, int) else device


def _likely(value: Any, state: ScriptState, call: LibraryCall) -> Value:
    return Value(value, LIKELY)


def _gpu_count(state: ScriptState, call: LibraryCall) -> Value:
    return Value(state.start.counts.gpus, LIKELY, formula=lambda counts: counts.gpus)


def _world_size(state: ScriptState, call: LibraryCall) -> Value:
    return Value(state.start.counts.world, LIKELY, formula=lambda counts: counts.world)


def _has_process_group(state: ScriptState, call: LibraryCall) -> Value:
    return Value(bool(state.trace.named("init_process_group", least=LIKELY)), LIKELY)


def _prepare(state: ScriptState, call: LibraryCall) -> Value | None:
    """accelerate returns what it is given, wrapped."""
    if call.library != "accelerate":
        return None
    return _first(call) if len(call.positional) == 1 else Value(Items(call.positional))


def _start_process(state: ScriptState, call: LibraryCall) -> None:
    is_process, is_notebook = call.last_name == "Process", call.last_name == "notebook_launcher"
    worker = call.argument("target", 1) if is_process else call.argument("function" if is_notebook else "fn", 0)
    passed = call.argument("args", 3 if is_process else 1) or Value(Items([]))
    if not worker or not isinstance(worker.held, LocalFunction | Partial):
        return
    is_listed = isinstance(passed.held, Items)
    values = [value.at_most(passed.certainty) for value in passed.held.values] if is_listed else []
    first = [] if is_process or is_notebook else [RANK]
    with state.changed(started_by=call, reach=state.reach):
        state.call(worker, CallArguments((*first, *values), has_more=not is_listed or "kwargs" in call.keywords))


_MODELS: dict[str, Model] = {
    **dict.fromkeys(("enumerate", "iter", "tqdm.tqdm", "tqdm.auto.tqdm"), _same),
    **dict.fromkeys(("argparse.Namespace", "types.SimpleNamespace"), _namespace),
    **dict.fromkeys(("exit", "quit", "sys.exit", "os._exit", "os.execv", "os.execvp"), _exit),
    **dict.fromkeys(("copy.copy", "copy.deepcopy"), _copy),
    **dict.fromkeys(("vars", "globals", "locals"), _vars),
    **dict.fromkeys(("*.HfArgumentParser", "*.TrlParser"), _dataclass_parser),
    **dict.fromkeys(
        ("tyro.cli", "fire.Fire", "typer.run", "jsonargparse.CLI", "jsonargparse.auto_cli"), _command_line_of
    ),
    **dict.fromkeys(("simple_parsing.parse", "draccus.parse", "pyrallis.parse"), _command_line_of),
    **dict.fromkeys(("torch.cuda.device_count", "torch.accelerator.device_count"), _gpu_count),
    **dict.fromkeys(("torch.cuda.is_available", "torch.accelerator.is_available"), partial(_likely, True)),
    **dict.fromkeys(("torch.cuda.is_bf16_supported", "torch.distributed.is_available"), partial(_likely, True)),
    **dict.fromkeys(("torch.backends.mps.is_available", "torch.xpu.is_available"), partial(_likely, False)),
    **dict.fromkeys(("torch.distributed.get_rank", "torch.cuda.current_device"), partial(_likely, 0)),
    "torch.accelerator.current_accelerator": partial(_likely, "cuda"),
    "torch.distributed.get_world_size": _world_size,
    "torch.distributed.is_initialized": _has_process_group,
    "torch.device": _device,
    "*.prepare": _prepare,
    "argparse.ArgumentParser": _argument_parser,
    "dataclasses.field": _field,
    "functools.partial": _partial,
    "os.getenv": _getenv,
    "dict": _dict,
    "exec": _exec,
    "getattr": _getattr,
    "setattr": _setattr,
    "super": _super,
}
