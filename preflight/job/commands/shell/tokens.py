"""A shell script as words and operators."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_NESTING = 40


class ShellError(ValueError):
    """The script cannot be followed any further; the message says why."""


class Letters(NamedTuple):
    """Letters that stand for themselves."""

    text: str
    is_quoted: bool


class Parameter(NamedTuple):
    """`${name[subscript]<operator><argument>}`"""

    name: str
    is_quoted: bool
    subscript: str = ""
    operator: str = ""  # also `length` for `${#name}`, and `other` for what we do not work out
    argument: Word = ()


class Arithmetic(NamedTuple):
    """`$((expression))`"""

    expression: Word
    is_quoted: bool


class Substitution(NamedTuple):
    """`$(script)`, or a script in backquotes."""

    script: str
    is_quoted: bool


class ShellArray(NamedTuple):
    """What follows `name=` in `name=(a b)`."""

    elements: tuple[Word, ...]


Part = Letters | Parameter | Arithmetic | Substitution | ShellArray
Word = tuple[Part, ...]


class HereDocument:
    """Its body is read after the end of the line that opens it."""

    def __init__(self, delimiter: Word, strips_tabs: bool) -> None:
        self.delimiter = delimiter
        self.strips_tabs = strips_tabs
        self.body: Word = ()


class Place(NamedTuple):
    """Where a token starts."""

    line: int
    offset: int


class Token(NamedTuple):
    """A word or an operator."""

    operator: str  # empty for a word
    place: Place
    word: Word = ()
    document: HereDocument | None = None

    @property
    def bare(self) -> str:
        """The operator, or the word if it could be a keyword."""
        match self.word:
            case (Letters(text, False),):
                return text
        return self.operator


_BLANKS = re.compile(r"(?:[^\S\n]|\\\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r"\d{0,3}(<<<|<<-|<<|<[&>]|>[>&|]|[<>](?!\())|(&>>?|&&|\|[|&]|;;&?|;&|[;&|()\n])")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!-]")
_BRACED = re.compile(
    r"([#!](?!}))?([A-Za-z_][A-Za-z0-9_]*|[0-9]{1,4}|[@*#?$!-])(?:\[([^]}\n]{0,99})\])?(:?[-=+?]|##?|%%?|//?|:)?"
)
_WORD_TEXT = re.compile(r"[^\s;&|()<>\\'\"$`]+")
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w-]{0,60}>")  # to be filled in by whoever copies the script
_INNER_TEXT = re.compile(r"[^\\'\"$`(){}]+")


def literal(word: Word) -> str:
    """Return the text of a word that has no quotes or expansions."""
    return "".join(part.text for part in word if isinstance(part, Letters))


class Scanner:
    """Splits a script into tokens."""

    def __init__(self, text: str, depth: int = 0) -> None:
        self._text = text
        self._at = 0
        self._depth = depth
        self._counted = (0, 1)  # a position, and its line
        self._documents: list[HereDocument] = []

    def tokens(self) -> Iterator[Token]:
        """Yield the tokens in order. Raises ShellError."""
        while self._take(_BLANKS) and self._at < len(self._text):
            place = Place(self._line(), self._at)
            if expression := self._arithmetic(is_quoted=True):
                yield Token("", place, (Letters("((", False), expression))
            elif _PLACEHOLDER.match(self._text, self._at) or not (found := self._take(_OPERATOR)):
                yield Token("", place, self._word())
            elif found[1] in ("<<", "<<-"):
                self._take(_BLANKS)
                document = HereDocument(self._word(), found[1] == "<<-")
                self._documents.append(document)
                yield Token("<<", place, document=document)
            else:
                if found[2] == "\n":
                    self._read_documents()
                yield Token(found[1] or found[2], place)

    def _line(self) -> int:
        at, line = self._counted
        self._counted = self._at, line + self._text.count("\n", at, self._at)
        return self._counted[1]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        is_there = self._text.startswith(text, self._at)
        self._at += len(text) * is_there
        return is_there

    def _unclosed(self, what: str, start: int) -> ShellError:
        return ShellError(f"the {what} on line {self._text.count(chr(10), 0, start) + 1} is never closed")

    def _read_documents(self) -> None:
        documents, self._documents = self._documents, []
        for document in documents:
            lines, delimiter = [], literal(document.delimiter)
            while self._at < len(self._text):
                line = self._until("\n", may_end=True)
                line = line.lstrip("\t") if document.strips_tabs else line
                if line == delimiter:
                    break
                lines.append(line + "\n")
            is_literal = any(isinstance(part, Letters) and part.is_quoted for part in document.delimiter)
            body = "".join(lines)
            document.body = (Letters(body, True),) if is_literal else Scanner(body, self._depth + 1).template()

    def _until(self, end: str, may_end: bool = False) -> str:
        start, stop = self._at, self._text.find(end, self._at)
        if stop < 0 and not may_end:
            raise self._unclosed(end, start)
        self._at = stop + 1 if stop >= 0 else len(self._text)
        return self._text[start : stop if stop >= 0 else None]

    def template(self) -> Word:
        """The whole text as a here-document: `$` works, and quotes are plain characters."""
        return tuple(self._inside("", is_quoted=True))

    def _word(self) -> Word:
        parts: list[Part] = []
        while True:
            ends_with = parts[-1].text[-1:] if parts and isinstance(parts[-1], Letters) else ""
            if found := self._take(_WORD_TEXT) or self._take(_PLACEHOLDER):
                parts.append(Letters(found[0], False))
            elif self._skip("<(") or self._skip(">("):
                self._parenthesised()
                parts.append(Parameter("pipe", True, operator="other"))
            elif ends_with == "=" and self._skip("("):
                parts.append(ShellArray(tuple(token.word for token in self._parenthesised() if not token.operator)))
            elif ends_with in tuple("?*+@") and self._skip("("):
                self._parenthesised()  # an extended pattern
            elif self._text.startswith(tuple("\\'\"$`"), self._at):
                parts += self._special(is_quoted=False, escapable=None)
            else:
                return tuple(parts)

    def _parenthesised(self) -> list[Token]:
        """Up to the `)` that matches the one just read. Those after the patterns of a `case` match nothing."""
        start, tokens, opened = self._at, list[Token](), []
        self._deeper()
        for token in self.tokens():
            starts_command = not tokens or tokens[-1].operator or tokens[-1].bare in ("do", "then", "else", "{")
            if token.operator == "(" or (token.bare == "case" and starts_command):
                opened.append(token.bare)
            elif (token.operator == ")" and opened[-1:] == ["("]) or (token.bare == "esac" and opened[-1:] == ["case"]):
                opened.pop()
            elif token.operator == ")" and not opened:
                self._depth -= 1
                return tokens
            tokens.append(token)
        raise self._unclosed("(", start)

    def _deeper(self) -> None:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ShellError(f"line {self._line()} is nested more than {MAX_NESTING} levels deep")

    def _inside(self, closer: str, is_quoted: bool) -> list[Part]:
        """Up to a closing `"`, `}` or `)`; without one, to the end."""
        start, parts, parentheses = self._at, list[Part](), 0
        quotes = "" if closer in ('"', "") else '"' if is_quoted else "'\""
        escapable = "$`\\" + closer + quotes if is_quoted else None
        self._deeper()
        while not (closer and not parentheses and self._skip(closer)):
            character = self._text[self._at : self._at + 1]
            if not character and closer:
                raise self._unclosed({"}": "${", ")": "(("}.get(closer, closer), start)
            if not character:
                break
            if found := self._take(_INNER_TEXT):
                parts.append(Letters(found[0], is_quoted))
            elif character in "\\$`" + quotes:
                parts += self._special(is_quoted, escapable)
            else:
                parentheses += {"(": 1, ")": -1}.get(character, 0) if closer == ")" else 0
                parts.append(Letters(character, is_quoted))
                self._at += 1
        self._depth -= 1
        return parts

    def _special(self, is_quoted: bool, escapable: str | None) -> list[Part]:
        """What a backslash, a quote or a `$` starts. A backslash escapes anything where `escapable` is None."""
        if self._skip("\\\n"):
            return []
        if self._skip("\\"):
            character = self._text[self._at : self._at + 1]
            is_escape = character and (escapable is None or character in escapable)
            return [Letters(character if is_escape and self._skip(character) else "\\", True)]
        if self._skip("'"):
            return [Letters(self._until("'"), True)]
        if self._skip('"') or (not is_quoted and self._skip('$"')):
            return self._inside('"', is_quoted=True) or [Letters("", True)]
        if not is_quoted and self._skip("$'"):
            text = self._escaped("'")
            return [Letters(re.sub(r"\\([nt'\"\\])", lambda m: {"n": "\n", "t": "\t"}.get(m[1], m[1]), text), True)]
        if self._skip("`"):
            return [Substitution(re.sub(r"\\([$`\\])", r"\1", self._escaped("`")), is_quoted)]
        self._skip("$")
        return [self._after_dollar(is_quoted)]

    def _escaped(self, quote: str) -> str:
        if not (found := self._take(re.compile(rf"((?:[^\\{quote}]|\\.)*){quote}", re.DOTALL))):
            raise self._unclosed(quote, self._at)
        return found[1]

    def _after_dollar(self, is_quoted: bool) -> Part:
        if expression := self._arithmetic(is_quoted):
            return expression
        if self._skip("("):
            start = self._at
            self._parenthesised()
            return Substitution(self._text[start : self._at - 1], is_quoted)
        if not self._skip("{"):
            name = self._take(_NAME)
            return Parameter(name[0], is_quoted) if name else Letters("$", is_quoted)
        head = self._take(_BRACED)
        argument = tuple(self._inside("}", is_quoted))
        if not head or head[1] == "!" or (argument and (head[1] or not head[4])):
            return Parameter(head[2] if head else "unknown", is_quoted, operator="other")
        return Parameter(head[2], is_quoted, head[3] or "", "length" if head[1] else head[4] or "", argument)

    def _arithmetic(self, is_quoted: bool) -> Arithmetic | None:
        """None, with nothing read, where `((` only opens two subshells."""
        if not self._text.startswith("((", self._at):
            return None
        ahead, depth = self._text[self._at : self._at + 1000], 0
        for found in re.finditer(r"[()]", ahead):
            depth += 1 if found[0] == "(" else -1
            if depth == 1 and found[0] == ")":
                if ahead[found.end() : found.end() + 1] != ")":
                    break
                self._skip("((")
                expression = tuple(self._inside(")", is_quoted=True))
                self._skip(")")
                return Arithmetic(expression, is_quoted)
        return None
