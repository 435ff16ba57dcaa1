"""The values of a script's words."""

import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase

from preflight.job.commands.shell.arithmetic import calculate
from preflight.job.commands.shell.state import STEP_EFFORT, State, Value
from preflight.job.commands.shell.tokens import Arithmetic, Letters, Parameter, ShellArray, Substitution, Word

MAX_MATCHED = 300  # characters of a pattern, or of a value that is trimmed by one

_Piece = Letters | None  # None parts two elements of an array


class Expander:
    """Expands variables, arithmetic and `$(...)` in words."""

    def __init__(self, state: State, output_of: Callable[[str], str], unset_is_empty: bool = False) -> None:
        """An unset variable stays unknown, as the job may be given it. Only a test finds it empty."""
        self._state = state
        self._output_of = output_of
        self._unset_is_empty = unset_is_empty

    def text(self, word: Word) -> str:
        """Return a word without splitting, as in an assignment."""
        return "".join(piece.text if piece else " " for piece in self._pieces(word))

    def fields(self, words: Iterable[Word]) -> tuple[str, ...]:
        """Return the words that a command gets, after splitting."""
        return tuple(field for word in words for field in _split(self._pieces(word)))

    def _pieces(self, word: Word) -> list[_Piece]:
        pieces: list[_Piece] = []
        for at, part in enumerate(word):
            match part:
                case Letters(text, False) if at == 0 and re.match(r"~(/|$)", text):
                    new: list[_Piece] = [
                        Letters(self._state.scope.variable("HOME") or "~", True),
                        Letters(text[1:], False),
                    ]
                case Letters():
                    new = [part]
                case Parameter():
                    new = self._parameter(part)
                case Arithmetic(expression, is_quoted):
                    new = [Letters(self.calculate(self.text(expression)), is_quoted)]
                case Substitution(script, is_quoted):
                    new = [Letters(self._output_of(script), is_quoted)]
                case ShellArray():
                    new = []
            self._state.run.spend(sum(len(piece.text) + STEP_EFFORT for piece in new if piece))
            pieces += new
        return pieces

    def calculate(self, expression: str) -> str:
        """Return the value of `$((expression))` as text, and forget the variables that it assigns."""
        self._state.run.spend(10 * len(expression))
        for assigned in re.finditer(r"\b([A-Za-z_]\w*)\s*(\+\+|--|[-+*/%]?=(?!=))", expression):
            self._state.forget(assigned[1])
        number = calculate(expression, lambda name: _first(self._state.get(name)))
        return "$((...))" if number is None else str(number)

    def _parameter(self, part: Parameter) -> list[_Piece]:
        value = self._lookup(part)
        operator = part.operator.removeprefix(":") or part.operator
        if operator in ("-", "=", "+"):
            is_set = value is not None and (bool(value) or ":" not in part.operator)
            if isinstance(value, str) and re.fullmatch(r"\$(\w+|[@*])", value):  # only the run knows if it is set
                if not self._state.run.may_guess():
                    return [Letters(value, part.is_quoted)]
                is_set = False
            if is_set == (operator == "+"):
                if operator == "=":
                    self._state.set(part.name, self.text(part.argument))
                return self._pieces(part.argument) or [Letters("", part.is_quoted)]
            value = "" if operator == "+" else value
        elif value is None:
            value = "" if self._unset_is_empty and not operator else None
        elif operator not in ("", "?"):
            value = self._edited(value, part)
        if value is None:
            return [Letters(f"${{{part.name}}}" if part.operator else f"${part.name}", part.is_quoted)]
        if isinstance(value, str) or "*" in (part.name, part.subscript):
            return [Letters(value if isinstance(value, str) else " ".join(value), part.is_quoted)]
        return [piece for element in value for piece in (None, Letters(element, part.is_quoted))][1:]

    def _lookup(self, part: Parameter) -> Value | None:
        value = self._state.get(part.name)
        if value is None or part.name in ("@", "*"):
            return value
        if isinstance(value, str) and "$" in value and part.subscript:
            return f"${part.name}"
        elements = (value,) if isinstance(value, str) else value
        if part.subscript in ("@", "*"):
            return elements
        index = self.calculate(re.sub(r"\$\{?(\w+)\}?", r"\1", part.subscript)) if part.subscript else "0"
        if not index.isdigit() or any("$" in element for element in elements[: int(index)]):
            return f"${part.name}"
        return next(iter(elements[int(index) :]), None)

    def _edited(self, value: Value, part: Parameter) -> Value | None:
        argument = self.text(part.argument)
        if "$" in argument or part.operator == "other":
            return None
        if part.operator == ":":
            return self._slice((self._state.get("0"), *value) if part.name in ("@", "*") else value, argument)
        if "$" in "".join(value):
            return None
        if part.operator == "length":
            return str(len(value))
        if not isinstance(value, str) or max(len(value), len(argument)) > MAX_MATCHED:
            return None
        self._state.run.spend(len(value) * (len(argument) + 10))
        if part.operator in ("/", "//"):
            old, _, new = argument.partition("/")
            is_plain = old and not re.search(r"[*?[]|^[#%]", old)
            return value.replace(old, new, 1 if part.operator == "/" else -1) if is_plain else None
        return _trimmed(value, argument, from_start="#" in part.operator, longest=len(part.operator) == 2)

    def _slice(self, value: Value | tuple[Value | None, ...], bounds: str) -> Value | None:
        numbers = [self.calculate(bound) for bound in bounds.split(":")[:2]]
        if not all(map(str.isdigit, numbers)) or "$" in value:
            return None
        start, length = int(numbers[0]), int(numbers[1]) if numbers[1:] else len(value)
        chosen = value[start : start + length]
        return chosen if isinstance(chosen, str) else tuple(map(str, chosen))


def matches(text: str, pattern: str) -> bool | None:
    """Say whether a text matches a pattern. None: only the run can know."""
    is_known = "$" not in text + pattern and max(len(text), len(pattern)) <= MAX_MATCHED
    return True if pattern == "*" else fnmatchcase(text, pattern) if is_known else None


def _first(value: Value | None) -> str | None:
    return next(iter(value), None) if isinstance(value, tuple) else value


def _trimmed(value: str, pattern: str, from_start: bool, longest: bool) -> str:
    lengths = range(len(value), -1, -1) if longest else range(len(value) + 1)
    for length in lengths:
        cut = length if from_start else len(value) - length
        dropped, kept = (value[:cut], value[cut:]) if from_start else (value[cut:], value[:cut])
        if fnmatchcase(dropped, pattern):
            return kept
    return value


def _split(pieces: list[_Piece]) -> Iterator[str]:
    field: list[str] = []
    for piece in pieces:
        if piece and piece.is_quoted:
            field.append(piece.text)
            continue
        for at, chunk in enumerate(re.split(r"[ \t\n]+", piece.text if piece else " ")):
            if at and field:
                yield "".join(field)
                field = []
            field += [chunk] if chunk else []
    if field:
        yield "".join(field)
