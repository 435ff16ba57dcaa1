"""Parsers that take their flags from a dataclass or a function: HfArgumentParser, tyro, Fire, click and their kind."""

import ast
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from preflight.inputs.documents import parse_document
from preflight.job.script.evaluation import parsers
from preflight.job.script.evaluation.names import LocalClass, LocalFunction
from preflight.job.script.evaluation.parsers import Argument, DeclaredParser
from preflight.job.script.evaluation.state import CallArguments, ScriptState
from preflight.job.script.evaluation.trace import StrictParse
from preflight.job.script.evaluation.values import (
    CERTAIN,
    LIKELY,
    NONE,
    UNKNOWN,
    External,
    Instance,
    Table,
    Value,
    blur,
    wrapped,
)
from preflight.records.errors import InputError

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py")


class DataclassParser(NamedTuple):
    """transformers' HfArgumentParser, or TRL's parser that is built on it."""

    classes: tuple[Value, ...]
    added: list[str]  # calls such as `add_argument`, by which it takes more than their fields


def library_bases(local: LocalClass) -> list[str]:
    """Return the full names of the library classes that a local class derives from."""
    bases = (base.held for one in local.ancestry() for base in one.bases)
    return [base.name for base in bases if isinstance(base, External) and "." in base.name]


def _fields(local: LocalClass) -> dict[str, Value]:
    """Return a dataclass's fields in order, with their defaults."""
    fields = {}
    for one in reversed(local.ancestry()):
        for node in one.node.body:
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                fields[node.target.id] = one.attributes.get(node.target.id) or UNKNOWN
    return fields


def fill_dataclass(state: ScriptState, instance: Value, arguments: CallArguments) -> None:
    """Follow the `__init__` that `@dataclass` writes."""
    attributes, local = instance.held
    fields = _fields(local)
    for name, default in fields.items():
        attributes.set(name, default.at_most(LIKELY if arguments.has_more else CERTAIN))
    if arguments.positional and library_bases(local):  # their fields come first
        blur(instance)
    for name, value in (*zip(fields, arguments.positional, strict=False), *arguments.keywords.items()):
        attributes.set(name, value)
    if local.lookup("__post_init__"):
        state.call(state.attribute(instance, "__post_init__"), CallArguments())


def parse_flags(state: ScriptState, defaults: Mapping[str, Value], takes_any: bool = False) -> dict[str, Value]:
    """Return the values of flags with these names and defaults. `takes_any`: and of every other flag that is given."""
    words = [word.held for word in state.argv.values[1:]]
    parser = DeclaredParser(takes_prefixes=False)
    parser.is_open = True
    given = [word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")]
    for name in dict.fromkeys((*defaults, *(filter(str.isidentifier, given) if takes_any else ()))):
        spellings = tuple(dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")))
        parser.arguments.append(Argument(spellings, name, "?", Value(True), parsers.LITERAL))
        default = defaults.get(name, UNKNOWN)
        parser.defaults.set(name, default if default.is_constant else default.at_most(LIKELY))
        if default.held is True and f"no_{name}" not in defaults:
            negations = (f"--no_{name}", f"--no-{name.replace('_', '-')}")
            parser.arguments.append(Argument(negations, name, 0, Value(False)))
    parsed = parsers.parse(state, Value(parser), NONE, is_strict=False)
    namespace: Table = parsed.namespace.held.attributes
    values = namespace.known()
    if any(word.endswith(_CONFIG_SUFFIXES) for word in words):  # such parsers lay a config over their defaults
        return {name: _as_guess_unless_given(value) for name, value in values.items()}
    return values


def _as_guess_unless_given(value: Value) -> Value:
    return value if value.flag and value.flag.is_given else value.at_most(LIKELY)


def parse_into(state: ScriptState, target: Value) -> Value:
    """Fill a dataclass, or call a function, with the command's flags."""
    held = target.held
    if isinstance(held, LocalFunction):
        signature = held.node.args
        names = [parameter.arg for parameter in (*signature.args, *signature.kwonlyargs)]
        values = parse_flags(state, {name: held.defaults.get(name, UNKNOWN) for name in names}, bool(signature.kwarg))
        has_operands = len(state.argv.values) > 1 and not state.argv.values[1].held.startswith("-")
        if has_operands:  # they fill the first parameters
            values = {name: _as_guess_unless_given(value) for name, value in values.items()}
        return state.call(target, CallArguments(keywords=values))
    if isinstance(held, LocalClass):
        state.trace.command_line.dataclasses += (bases := library_bases(held))
        return state.call(target, CallArguments(keywords=parse_flags(state, _fields(held), bool(bases))))
    if isinstance(held, External):
        state.trace.command_line.dataclasses.append(held.name)
        return Value(Instance(Table(parse_flags(state, {}, takes_any=True), is_open=True)))
    return UNKNOWN


def note_strict_parse(state: ScriptState, parser: DataclassParser, method: str, arguments: CallArguments) -> None:
    """Record a parse of the command line that stops at an unknown flag, if all of the parser's classes are known."""
    is_plain = not (
        arguments.positional or arguments.has_more or arguments.keywords.keys() - {"fail_with_unknown_args"}
    )
    if not is_plain or parser.added or state.argv.is_open:
        return
    classes, own_fields = [], ["config"] if method == "parse_args_and_config" else []
    for one in parser.classes:
        if one.certainty < CERTAIN:
            return
        if isinstance(one.held, External):
            classes.append(one.held.name)
        elif isinstance(one.held, LocalClass) and not one.held.has_unseen_base and not _has_aliases(one.held):
            classes += library_bases(one.held)
            own_fields += _fields(one.held)
        else:
            return
    words = (re.match(r"--([A-Za-z][\w-]*)(=|$)", str(word.held)) for word in state.argv.values[1:])
    flags = tuple(word[1] for word in words if word and word[1] != "help")
    call = state.record(f".{method}", CallArguments())
    state.trace.command_line.strict_parse = StrictParse(call, tuple(classes), tuple(own_fields), flags)


def _has_aliases(local: LocalClass) -> bool:
    return any("aliases" in ast.unparse(one.node) for one in local.ancestry())


def fill_from_file(state: ScriptState, parsed: Sequence[Value], given: Sequence[Value]) -> None:
    """Follow `parse_json_file` and its kind. A path that we cannot follow is likeliest the command's own config."""
    words = (value.held for value in (*given, *state.argv.values[1:]) if isinstance(value.held, str))
    path = next((word for word in words if word.endswith((".json", ".yaml", ".yml"))), "")
    try:
        place, text = state.start.scope.read(path)
        written = parse_document(text, place).data
    except InputError:
        return
    if not isinstance(written, dict):
        return
    state.spend(len(written))
    for attributes in (one.held.attributes for one in parsed if isinstance(one.held, Instance)):
        for name, value in written.items():
            attributes.set(name, wrapped(value).at_most(LIKELY))


def with_click_options(state: ScriptState, function: LocalFunction, arguments: CallArguments) -> CallArguments:
    """Add what `@click.option` passes to a command."""
    defaults = {}
    for decorator in function.decorators:
        if isinstance(decorator.held, External) and decorator.held.name == "click.option()":
            option = decorator.held.call
            names = [str(name.held) for name in option.positional if str(name.held).startswith("--")]
            implied = Value(False) if option.constant("is_flag") else NONE
            for name in names[:1]:
                defaults[name[2:].partition("/")[0].replace("-", "_")] = option.argument("default") or implied
    if not defaults:
        return arguments
    # Short names and callbacks are not followed.
    values = {name: _as_guess_unless_given(value) for name, value in parse_flags(state, defaults).items()}
    return CallArguments(arguments.positional, values, has_more=True)


def configure_globals(state: ScriptState) -> None:
    """Follow an `exec` that lays the command line over a script's own constants, as nanoGPT's does."""
    names = state.frame.names
    constants = {name: value for name, value in names.known().items() if value.is_constant and name[0] != "_"}
    if state.frame.outer is None:
        for name, value in parse_flags(state, constants).items():
            names.set(name, value)
    for name, value in names.known().items():
        if value.is_constant and name[0] != "_":
            names.set(name, _as_guess_unless_given(value))
