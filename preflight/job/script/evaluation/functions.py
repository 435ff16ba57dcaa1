"""Calls: into the script's own functions and classes, and out to libraries."""

import ast
import re
from collections import Counter

from preflight.job.script.evaluation import library, methods, signatures, unseen
from preflight.job.script.evaluation.expressions import Expressions
from preflight.job.script.evaluation.names import Frame, LocalClass, LocalFunction, Partial
from preflight.job.script.evaluation.parsers import DeclaredParser
from preflight.job.script.evaluation.state import MAX_STEPS, CallArguments
from preflight.job.script.evaluation.trace import LibraryCall
from preflight.job.script.evaluation.values import (
    CERTAIN,
    LIKELY,
    NONE,
    UNKNOWN,
    UNLIKELY,
    External,
    Instance,
    Items,
    Mutable,
    Table,
    Value,
    blur,
    either,
    update,
)
from preflight.job.script.start import ScriptStart

MAX_DEPTH = 12
STEPS_FOR_REPEATS = 500  # a function that has taken more is not entered again
STEPS_FOR_MODULES = 8_000  # after these, only the functions of the script itself are entered

_ENTRY_POINTS = r"main|train|run|work|tokeni[sz]e|preprocess"  # functions that a library is given in order to run them
_TRAINER_HOOKS = ("configure_optimizers", "train_dataloader")  # Lightning calls them


class Functions(Expressions):
    """Follows calls."""

    def __init__(self, file: str, start: ScriptStart) -> None:
        super().__init__(file, start)
        self._depth = 0
        self._script = file
        self._steps_in: Counter[ast.AST] = Counter()

    def function_of(self, node: ast.FunctionDef | ast.Lambda) -> Value:
        """Return the value of a definition."""
        signature = node.args
        names = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        written = dict(zip(reversed(names), reversed(signature.defaults), strict=False))
        written |= {
            one.arg: default
            for one, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
            if default
        }
        defaults = {name: self.value_of(default) for name, default in written.items()}
        with self.within(UNLIKELY):  # `@torch.autocast(...)` says nothing until the function is called
            decorators = tuple(map(self.value_of, node.decorator_list if isinstance(node, ast.FunctionDef) else ()))
        if not all(isinstance(one.held, External) for one in decorators):  # we call none of the script's own
            self.note_unseen()
        return Value(LocalFunction(node, self.frame, defaults, decorators))

    def visit_Lambda(self, node: ast.Lambda) -> Value:
        return self.function_of(node)

    def visit_Call(self, node: ast.Call) -> Value:
        if not isinstance(node.func, ast.Attribute):
            function = self.value_of(node.func)
            return self.call(function, self._arguments_of(node))
        receiver, name = self.value_of(node.func.value), node.func.attr
        arguments = self._arguments_of(node)
        if (result := methods.call_method(self, receiver, name, arguments)) is not None:
            return result
        function = self.attribute(receiver, name)
        if function.is_unknown:
            if isinstance(receiver.held, Mutable):
                receiver.held.blur()
            return self._call_unknown(f".{name}", arguments, receiver)
        if isinstance(function.held, External):
            return self._call_library(function, arguments, receiver)
        return self.call(function, arguments)

    def _arguments_of(self, node: ast.Call) -> CallArguments:
        positional, keywords = self.items_of(node.args), Table()
        for keyword in node.keywords:
            if keyword.arg is None:
                update(keywords, self.value_of(keyword.value), CERTAIN)
        named = {str(name): value for name, value in keywords.known().items()}
        named |= {keyword.arg: self.value_of(keyword.value) for keyword in node.keywords if keyword.arg}
        self.line = node.lineno
        written = tuple(keyword.arg for keyword in node.keywords if keyword.arg)
        return CallArguments(tuple(positional.values), named, positional.is_open or keywords.is_open, written)

    def call(self, function: Value, arguments: CallArguments) -> Value:
        self.spend()
        held = function.held
        if isinstance(held, External):
            return self._call_library(function, arguments, UNKNOWN)
        if isinstance(held, Partial):
            keywords = {**held.keywords, **arguments.keywords}
            all_of_them = CallArguments(
                held.positional + arguments.positional, keywords, held.has_more or arguments.has_more
            )
            return self.call(held.function.at_most(function.certainty), all_of_them)
        if isinstance(held, Instance):
            method = self.attribute(function, "__call__")
            held = method.held
        if isinstance(held, LocalFunction):
            return self._enter(held, arguments, function)
        if isinstance(held, LocalClass):
            return self._instantiate(held, arguments).at_most(function.certainty)
        return self._call_unknown("", arguments, UNKNOWN)

    def _call_library(self, function: Value, arguments: CallArguments, receiver: Value) -> Value:
        """A library is taken to leave its arguments as they are, except a parser."""
        name = function.held.name
        with self.within(function.certainty):
            call = self.record(name, arguments, receiver if function.flag is None else function)
            call.written = arguments.written
            if unseen.may_do_more(name):
                self.note_unseen()
            result = library.result_of(self, call)
            if result is None:
                self._run_entry_points(call)
        if result is None:
            result = methods.handed_parser(arguments) or Value(External(f"{name}()", call))
        return result.at_most(function.certainty)

    def _call_unknown(self, name: str, arguments: CallArguments, receiver: Value) -> Value:
        call = self.record(name, arguments, receiver)
        if unseen.may_do_more(name):
            self.note_unseen()
        blur(*arguments.values)
        self._run_entry_points(call)
        return methods.handed_parser(arguments) or UNKNOWN

    def _run_entry_points(self, call: LibraryCall) -> None:
        """Follow `launch(main, args=(options,))` and its kind."""
        passed = call.keywords.get("args", UNKNOWN).held
        arguments = CallArguments(tuple(passed.values) if isinstance(passed, Items) else (), has_more=True)
        for value in (*call.positional, *call.keywords.values()):
            if isinstance(value.held, LocalFunction) and re.search(_ENTRY_POINTS, getattr(value.held.node, "name", "")):
                self.call(value.at_most(LIKELY), arguments)

    def _enter(self, function: LocalFunction, arguments: CallArguments, called: Value) -> Value:
        """Follow a function, as far as the budgets go. A check must stay instant."""
        most = MAX_STEPS // 2 if function.frame.file == self._script else STEPS_FOR_MODULES
        if self._depth > MAX_DEPTH or self._steps_in[function.node] > STEPS_FOR_REPEATS or self.steps > most:
            blur(*arguments.values, function.receiver or UNKNOWN)
            self._blur_globals(function)
            self.note_unseen()
            return UNKNOWN
        before = self.steps
        result = self._follow(function, arguments, called)
        self._steps_in[function.node] += self.steps - before
        return result

    def _follow(self, function: LocalFunction, arguments: CallArguments, called: Value) -> Value:
        node = function.node
        frame = Frame(function.frame.file, outer=function.frame, function=function)
        reach = min(self.reach or UNLIKELY, called.certainty)
        for name, value in self._parameters(function, signatures.with_click_options(self, function, arguments)).items():
            frame.names.set(name, value, reach)
        with self.changed(frame=frame, line=self.line, reach=reach, _depth=self._depth + 1):
            if isinstance(node, ast.Lambda):
                return self.value_of(node.body).at_most(called.certainty)
            self.run(node.body)
            if self.reach is not None:
                frame.returned.append((NONE, self.reach))
        if not frame.returned and called.certainty == CERTAIN and not function.decorators:  # it always raises
            self.reach = None
        return _result(frame).at_most(called.certainty)

    def _blur_globals(self, function: LocalFunction) -> None:
        """A function that is not followed may change what it declares `global`, and a parser that it can see."""
        names = function.frame.module.names
        body = function.node.body if isinstance(function.node, ast.FunctionDef) else []
        for name in (name for node in body if isinstance(node, ast.Global) for name in node.names):
            names.set(name, UNKNOWN, UNLIKELY)
        if not self.trace.command_line.long_names:
            blur(*(value for value in names.entries.values() if isinstance(value.held, DeclaredParser)))

    def _parameters(self, function: LocalFunction, arguments: CallArguments) -> dict[str, Value]:
        """A decorator that we do not know may pass further arguments."""
        signature = function.node.args
        names = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
        all_names = [*names, *(parameter.arg for parameter in signature.kwonlyargs)]
        positional = [*filter(None, [function.receiver]), *arguments.positional]
        may_have_more = arguments.has_more or not all(map(_only_wraps, function.decorators))
        bound = dict.fromkeys(all_names, UNKNOWN)
        bound |= {
            name: value.at_most(LIKELY if may_have_more else CERTAIN) for name, value in function.defaults.items()
        }
        bound |= dict(zip(names, positional, strict=False))
        bound |= {name: value for name, value in arguments.keywords.items() if name in all_names}
        if signature.vararg:
            bound[signature.vararg.arg] = Value(Items(positional[len(names) :], may_have_more))
        if signature.kwarg:
            others = {name: value for name, value in arguments.keywords.items() if name not in all_names}
            bound[signature.kwarg.arg] = Value(Table(others, may_have_more))
        return bound

    def _instantiate(self, local: LocalClass, arguments: CallArguments) -> Value:
        instance = Value(Instance(Table(), local))
        has_initializer = local.lookup("__init__") is not None
        for base in signatures.library_bases(local):  # a subclass of DataLoader or Trainer counts as one
            with self.within(LIKELY if has_initializer else CERTAIN):
                self.record(base, arguments._replace(has_more=arguments.has_more or has_initializer))
        if has_initializer:
            self.call(self.attribute(instance, "__init__"), arguments)
        elif local.is_dataclass:
            signatures.fill_dataclass(self, instance, arguments)
        else:
            blur(instance, *arguments.values)
        for hook in filter(local.lookup, _TRAINER_HOOKS):
            self.call(self.attribute(instance, hook).at_most(LIKELY), CallArguments())
        return instance


def _only_wraps(decorator: Value) -> bool:
    known = r"staticmethod|classmethod|property|torch\.|functools\.|click\."
    return isinstance(decorator.held, External) and re.match(known, decorator.held.name) is not None


def _result(frame: Frame) -> Value:
    """Return the likeliest of what a function returns."""
    ranked = sorted(frame.returned, key=lambda entry: -entry[1])
    result = ranked[0][0] if ranked else UNKNOWN
    for other, _ in ranked[1:]:
        result = either(other, result, LIKELY)
    return result
