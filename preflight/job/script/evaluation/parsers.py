"""A script's argparse parser. It is built again with the real argparse, which then reads the command's words."""

import argparse
import ast
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from preflight.job.scope import is_unresolved
from preflight.job.script.evaluation.state import CallArguments, ScriptState
from preflight.job.script.evaluation.values import (
    CERTAIN,
    LIKELY,
    NONE,
    UNKNOWN,
    Certainty,
    External,
    Flag,
    Instance,
    Items,
    Mutable,
    Table,
    Value,
    computed,
    plain,
    wrapped,
)
from preflight.records.script import ArgumentRefusal

LITERAL = Value(External("ast.literal_eval"))  # the type of a flag whose word is read as the value that it spells

_SWITCHES = {"store_true": Value(True), "store_false": Value(False), "store_const": None, "boolean": Value(True)}
_OTHER_SWITCHES = ("count", "append_const", "help", "version")
_NARGS = {
    "argparse.REMAINDER": "...",
    "argparse.OPTIONAL": "?",
    "argparse.ONE_OR_MORE": "+",
    "argparse.ZERO_OR_MORE": "*",
}
_TYPES = {"int": int, "float": float, "str": str, "bool": bool}


class Argument(NamedTuple):
    """One `add_argument`."""

    names: tuple[str, ...]
    dest: str
    nargs: int | str | None = None
    const: Value = UNKNOWN  # what it stores when it is given no value
    type: Value = NONE
    choices: Value = UNKNOWN
    is_required: bool = False
    is_stored: bool = True  # otherwise an action that we do not follow makes the value

    @property
    def long_name(self) -> str:
        """The first name with two dashes, or else the first."""
        return next((name for name in self.names if name.startswith("--")), self.names[0])


class DeclaredParser(Mutable):
    """The arguments that a script has declared so far."""

    def __init__(self, takes_prefixes: bool = True) -> None:
        self.arguments: list[Argument] = []
        self.defaults = Table()
        self._dests: set[str] = set()
        self.takes_prefixes = takes_prefixes
        self.is_shared = False  # it is a name of a local module, which others may import and add to

    def blur(self) -> None:
        self.is_open = True
        self.defaults.blur()

    def add(self, given: CallArguments, certainty: Certainty) -> None:
        """Follow `add_argument`. One that may not be made still counts as a flag that the script knows."""
        names, options = tuple(name.held for name in given.positional), given.keywords
        if not names or not all(isinstance(name, str) and name.strip("-") for name in names):
            self.is_open = True
            return
        action, nargs = _action(options.get("action")), _nargs(options.get("nargs"))
        is_switch = action in (*_SWITCHES, *_OTHER_SWITCHES)
        shape = [*given.positional, *(options[name] for name in ("action", "nargs") if name in options)]
        self.is_open |= given.has_more or (action == "custom" and not nargs) or nargs == "unknown"
        self.is_open |= any(value.certainty < CERTAIN and value.is_constant for value in shape)
        self.is_open |= certainty < CERTAIN and not names[0].startswith("-")
        argument = Argument(names, "", None if nargs == "unknown" else nargs)
        dest = options.get("dest", NONE).held
        argument = argument._replace(
            dest=dest if isinstance(dest, str) else argument.long_name.lstrip("-").replace("-", "_"),
            nargs=0 if is_switch else argument.nargs,
            const=_SWITCHES.get(action) or options.get("const", NONE),
            type=options.get("type", UNKNOWN if given.has_more else NONE).at_most(certainty),
            choices=plain(options.get("choices", UNKNOWN)).at_most(certainty),
            is_required=certainty == CERTAIN and _is_required(argument, options.get("required")),
            is_stored=action == "store" or action in _SWITCHES,
        )
        self._declare(argument, action, options.get("default"), min(certainty, LIKELY if given.has_more else CERTAIN))

    def _declare(self, argument: Argument, action: str, default: Value | None, certainty: Certainty) -> None:
        """Of several arguments with one `dest`, the first gives the default."""
        is_first = argument.dest not in self._dests
        self._dests.add(argument.dest)
        if is_first and (default or argument.dest not in self.defaults.entries):
            implied = {"store_true": Value(False), "store_false": Value(True)}.get(action, NONE)
            self.defaults.set(argument.dest, (default or implied).at_most(max(certainty, LIKELY)))
        elif (old := self.defaults.get(argument.dest)) and certainty < CERTAIN:
            self.defaults.set(argument.dest, old.at_most(LIKELY))
        self.arguments.append(argument)
        if action == "boolean":
            negations = tuple(f"--no-{name[2:]}" for name in argument.names if name.startswith("--"))
            self.arguments += [Argument(negations, argument.dest, 0, Value(False))] if negations else []

    def inherit(self, parent: "DeclaredParser") -> None:
        """Follow `parents=[parent]`."""
        self.arguments += parent.arguments
        self._dests |= parent._dests
        self.is_open |= parent.is_open
        self.is_shared |= parent.is_shared
        for dest, default in parent.defaults.known().items():
            self.defaults.set(dest, default)


def _action(action: Value | None) -> str:
    if action is None or isinstance(action.held, str):
        return action.held if action else "store"
    return "boolean" if action.held == External("argparse.BooleanOptionalAction") else "custom"


def _nargs(nargs: Value | None) -> int | str | None:
    held = nargs.held if nargs else None
    if isinstance(held, External):
        return _NARGS.get(held.name, "unknown")
    is_valid = held in (None, "?", "*", "+", "...") or (isinstance(held, int) and 0 <= held < 100)
    return held if is_valid else "unknown"


def _is_required(argument: Argument, required: Value | None) -> bool:
    if argument.names[0].startswith("-"):
        return required == Value(True)
    return argument.nargs not in ("?", "*", "...")


class _Given(NamedTuple):
    argument: Argument
    words: Any  # a word, a list of them, or None


class _Rebuilt(argparse.ArgumentParser):
    """Only says which words go to which argument."""

    def __init__(self, parser: DeclaredParser) -> None:
        super().__init__("script", add_help=False, allow_abbrev=parser.takes_prefixes, conflict_handler="resolve")
        self.given: list[_Given] = []
        group = self.add_argument_group()  # adding to a group spares a help formatter for each
        for argument in parser.arguments:
            recorder = {"action": _Recorder, "nargs": argument.nargs, "metavar": argument.long_name, "const": argument}
            group.add_argument(*argument.names, **recorder).required = False  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class _Recorder(argparse.Action):
    def __init__(self, *names: Any, const: Argument, **options: Any) -> None:
        super().__init__(*names, **options)
        self.argument = const

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if option_string or values not in (None, []):
            parser.given.append(_Given(self.argument, values))


class Parsed(NamedTuple):
    """What `parse_known_args` returns."""

    namespace: Value
    rest: Value


def parse(state: ScriptState, receiver: Value, words: Value, is_strict: bool) -> Parsed:
    """Follow `parse_args`, or else `parse_known_args`. `words` is None for the command line."""
    parser: DeclaredParser = receiver.held
    state.spend(len(parser.arguments))
    parser.is_open |= parser.is_shared and state.has_unread_modules()
    items = words.held if isinstance(words.held, Items) else Items(state.argv.values[1:], state.argv.is_open, True)
    is_sure = not items.is_open and not words.is_unknown and min(words.certainty, receiver.certainty) == CERTAIN
    texts = [item.held if isinstance(item.held, str) else "$WORD" for item in items.values]
    try:
        rebuilt = _Rebuilt(parser)
        given, rest = rebuilt.given, rebuilt.parse_known_args(texts)[1]
    except (ValueError, TypeError, argparse.ArgumentError):
        given, rest, is_sure = [], [], False
    if items.is_argv:
        is_whole = is_strict and not parser.is_open and state.certainty == CERTAIN and not state.is_caught
        _describe(state, parser, is_complete=is_whole and is_sure)
        if is_whole and is_sure:
            state.trace.command_line.refusal = _refusal(state, parser, given, rest, texts)
            state.trace.command_line.after_unseen = state.trace.unseen
    namespace = _namespace(state, parser, given)
    if not is_sure:
        namespace.blur()
    if items.is_argv:
        state.trace.command_line.values |= namespace.known()
    remaining = Items(map(Value, rest), is_open=not is_sure or parser.is_open, is_argv=items.is_argv)
    return Parsed(Value(Instance(namespace)), Value(remaining))


def _namespace(state: ScriptState, parser: DeclaredParser, given: Sequence[_Given]) -> Table:
    namespace = Table(parser.defaults.known(), is_open=parser.is_open)
    for argument in reversed(parser.arguments):
        default = parser.defaults.get(argument.dest) or UNKNOWN
        if isinstance(default.held, str):
            default = _converted(state, argument, default)
        namespace.set(argument.dest, _from_flag(default, argument, is_given=False))
    for argument, words in given:
        if not argument.is_stored:
            value = UNKNOWN
        elif words is None or argument.nargs == 0:
            value = argument.const
        elif isinstance(words, list):
            value = Value(Items(_converted(state, argument, Value(word)) for word in words))
        else:
            value = _converted(state, argument, Value(words))
        namespace.set(argument.dest, _from_flag(value, argument, is_given=True))
    if state.start.rank_flag:
        namespace.set("local_rank", Value(0, LIKELY))
    return namespace


def _from_flag(value: Value, argument: Argument, is_given: bool) -> Value:
    name = argument.long_name
    is_exact = argument.nargs != 0 and name.startswith("-")
    return value._replace(flag=Flag(name, is_given, is_exact, value.held if value.is_constant else None))


def _converted(state: ScriptState, argument: Argument, word: Value) -> Value:
    kind = argument.type.held
    if is_unresolved(word.held):
        return UNKNOWN
    if kind is None:
        return word
    if not isinstance(kind, External):
        with state.changed(reach=state.reach):  # it may raise for a word that we misjudge
            return state.call(argument.type, CallArguments((word,)))
    if kind.name in _TYPES:
        return computed(_TYPES[kind.name], word)
    return _literal(word.held).at_most(word.certainty if argument.type is LITERAL else LIKELY)


def _literal(word: str) -> Value:
    try:
        return wrapped(ast.literal_eval({"true": "True", "false": "False"}.get(word, word[:200])))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return Value(word)


def _describe(state: ScriptState, parser: DeclaredParser, is_complete: bool) -> None:
    line = state.trace.command_line
    line.is_complete |= is_complete
    line.takes_prefixes |= parser.takes_prefixes
    for argument in parser.arguments:
        if not argument.names[0].startswith("-"):
            continue
        line.long_names |= dict.fromkeys(argument.names, argument.long_name)
        line.switches.update(argument.names if argument.nargs == 0 else ())
        default = plain(parser.defaults.get(argument.dest) or UNKNOWN)
        if not default.is_unknown and default.held is not None:
            is_negation = argument.nargs == 0 and argument.const.held is not True
            line.defaults[argument.dest if is_negation else argument.long_name.lstrip("-")] = default.held


def _refusal(
    state: ScriptState, parser: DeclaredParser, given: Sequence[_Given], rest: Sequence[str], words: Sequence[str]
) -> ArgumentRefusal | None:
    """Return the first thing about which argparse would stop the script."""
    place = str(state.place)
    if {"-h", "--help"}.intersection(words):
        return None
    flags = [word.partition("=")[0] for word in rest if word.startswith("-") and word != "--"]
    if unknown := [flag for flag in flags if not is_unresolved(flag)]:
        return ArgumentRefusal("flag", tuple(unknown), place, is_sure="--" not in words)
    for argument, value in given:
        for word in value if isinstance(value, list) else [value]:
            if isinstance(word, str) and (expected := _expected_instead(argument, word)):
                return ArgumentRefusal("value", (argument.long_name, word), place, expected)
    if any(map(_may_be_other_words, words)):
        return None
    if left_over := [word for word in rest if word != "--"]:  # what becomes of `--` differs between Pythons
        # Pythons differ in which words an optional or repeated positional argument takes.
        is_fixed = all(one.names[0].startswith("-") or not isinstance(one.nargs, str) for one in parser.arguments)
        return ArgumentRefusal("word", tuple(left_over), place, is_sure=is_fixed)
    named = {one.argument.dest for one in given} | ({"local_rank"} if state.start.rank_flag else set())
    missing = [one.long_name for one in parser.arguments if one.is_required and one.dest not in named]
    return ArgumentRefusal("missing", tuple(missing), place) if missing else None


def _may_be_other_words(word: str) -> bool:
    """In a job script, the shell expands a variable, a glob or braces."""
    return is_unresolved(word) or any(sign in word for sign in "*?{")


def _expected_instead(argument: Argument, word: str) -> str | None:
    kind = argument.type.held.name if isinstance(argument.type.held, External) else argument.type.held
    if _may_be_other_words(word) or argument.type.certainty < CERTAIN or kind not in (None, "int", "float", "str"):
        return None
    try:
        value = _TYPES[kind or "str"](word)
    except ValueError:
        return "a whole number" if kind == "int" else "a number"
    choices = argument.choices
    if isinstance(choices.held, list) and choices.certainty == CERTAIN and value not in choices.held:
        return "one of " + ", ".join(map(str, choices.held[:12]))
    return None
