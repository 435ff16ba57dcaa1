"""The methods of texts, lists, dicts and parsers."""

from preflight.job.script.evaluation import operators, parsers, signatures
from preflight.job.script.evaluation.parsers import DeclaredParser
from preflight.job.script.evaluation.signatures import DataclassParser
from preflight.job.script.evaluation.state import CallArguments, ScriptState
from preflight.job.script.evaluation.values import (
    CERTAIN,
    LIKELY,
    MAX_TEXT,
    NONE,
    UNKNOWN,
    Items,
    Table,
    Value,
    blur,
    computed,
    update,
)

_OF_TEXTS = ("lower", "upper", "strip", "lstrip", "rstrip", "startswith", "endswith", "split", "rsplit", "isdigit")


def call_method(state: ScriptState, receiver: Value, name: str, arguments: CallArguments) -> Value | None:
    """Return what a method gives, or None if it is not one that we know."""
    held = receiver.held
    if isinstance(held, str):
        is_known = name in _OF_TEXTS or (name == "replace" and len(held) < 200)
        is_known = is_known and not arguments.keywords and not arguments.has_more
        return computed(getattr(str, name), receiver, *arguments.positional) if is_known else UNKNOWN
    if isinstance(held, Table):
        return _of_dict(state, receiver, name, arguments)
    if isinstance(held, Items) and name == "append" and len(arguments.positional) == 1 and len(held.values) < MAX_TEXT:
        held.is_open |= min(state.write_certainty, receiver.certainty) < CERTAIN
        held.values += arguments.positional
        return NONE
    if isinstance(held, DeclaredParser):
        return _of_parser(state, receiver, name, arguments)
    if isinstance(held, DataclassParser) and name.startswith("add_"):
        held.added.append(name)
        return UNKNOWN
    if isinstance(held, DataclassParser) and name.startswith("parse_") and name != "parse_args":
        if name in ("parse_args_into_dataclasses", "parse_args_and_config"):
            signatures.note_strict_parse(state, held, name, arguments)
        parsed = [signatures.parse_into(state, one) for one in held.classes]
        if name not in ("parse_args_into_dataclasses", "parse_args_and_config"):  # the values are in a file
            blur(*parsed)
            signatures.fill_from_file(state, parsed, [*arguments.positional, *arguments.keywords.values()])
        has_rest = arguments.keywords.get("return_remaining_strings", NONE).held is True
        return Value(Items([*parsed, UNKNOWN] if has_rest else parsed))
    return None


def _of_dict(state: ScriptState, receiver: Value, name: str, arguments: CallArguments) -> Value | None:
    table: Table = receiver.held
    key, default = (*arguments.positional, NONE, NONE)[:2]
    if name in ("get", "pop", "setdefault"):
        is_there = key.is_constant and key.held in table.entries
        result = entry_or(receiver, key, default)
        if name == "pop":
            state.set_entry(receiver, key, None)
        elif name == "setdefault" and not is_there:
            with state.within(LIKELY if table.is_open else CERTAIN):
                state.set_entry(receiver, key, default)
        return result
    if name == "update":
        changes = Table(is_open=arguments.has_more)
        for other in (*arguments.positional, Value(Table(arguments.keywords))):
            update(changes, other, CERTAIN)
        if changes.is_open:
            table.blur()
        for one, value in changes.known().items():
            state.set_entry(receiver, Value(one), value)
        return NONE
    return _view(table, name).at_most(receiver.certainty) if name in ("items", "keys", "values", "copy") else None


def entry_or(holder: Value, key: Value, default: Value) -> Value:
    """Return `holder.get(key, default)`."""
    table: Table = holder.held
    if not key.is_constant or key.held in table.entries:
        return operators.item_of(holder, key)
    return default.at_most(min(holder.certainty, key.certainty, LIKELY if table.is_open else CERTAIN))


def _view(table: Table, name: str) -> Value:
    entries = table.known()
    if name == "copy":
        return Value(Table(entries, table.is_open))
    pairs = (Value(Items([Value(key), value])) for key, value in entries.items())
    views = {"items": pairs, "keys": map(Value, entries), "values": entries.values()}
    return Value(Items(views[name], table.is_open))


def _of_parser(state: ScriptState, receiver: Value, name: str, arguments: CallArguments) -> Value | None:
    parser: DeclaredParser = receiver.held
    if name == "add_argument":
        parser.add(arguments, min(state.write_certainty, receiver.certainty))
        return UNKNOWN
    if name in ("add_argument_group", "add_mutually_exclusive_group"):
        return receiver
    if name == "set_defaults":
        update(parser.defaults, Value(Table(arguments.keywords, arguments.has_more)), state.write_certainty)
        return NONE
    if name in ("parse_args", "parse_known_args"):
        words = arguments.keywords.get("args") or next(iter(arguments.positional), NONE)
        parsed = parsers.parse(state, receiver, words, is_strict=name == "parse_args")
        if len(arguments.positional) > 1 or "namespace" in arguments.keywords:  # its values replace the defaults
            blur(parsed.namespace, *arguments.values[-1:])
        return parsed.namespace if name == "parse_args" else Value(Items(parsed))
    if name in ("error", "exit"):
        state.may_have_exited |= name == "exit"
        state.reach = None
    return UNKNOWN if name.startswith(("error", "exit", "print_", "format_")) else None


def handed_parser(arguments: CallArguments) -> Value | None:
    """Return the parser that a function which we do not follow was given. It may add flags, and mostly returns it."""
    for value in arguments.values:
        if isinstance(value.held, DeclaredParser):
            value.held.is_open = True
            return value.at_most(LIKELY)
    return None
