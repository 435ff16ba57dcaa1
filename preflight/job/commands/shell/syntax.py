"""A shell script's commands and the way that they nest."""

from __future__ import annotations

from collections.abc import Iterator

from preflight.job.commands.shell.tokens import (
    MAX_NESTING,
    HereDocument,
    Letters,
    Place,
    Scanner,
    ShellError,
    Token,
    Word,
    literal,
)
from preflight.records.record import record


@record
class Simple:
    """One command, with its assignments and redirections."""

    words: tuple[Word, ...]
    place: Place
    document: HereDocument | None = None  # its standard input
    output: Word = ()  # the file after `>`
    writes_file: bool = False  # by any redirection


@record
class Pipeline:
    """`first | second`, or `! command`."""

    stages: Body
    is_negated: bool


@record
class Chain:
    """`first && second || third`"""

    first: Node
    rest: tuple[tuple[bool, Node], ...]  # each with the status that lets it run


@record
class Branches:
    """`if`, `while` and `until`. The first body whose condition holds runs; an empty condition always does."""

    arms: tuple[tuple[Body, Body], ...]
    repeats: bool = False


@record
class For:
    """`for name in items`."""

    name: str
    items: tuple[Word, ...] | None  # None: the arguments, or a count
    body: Body


@record
class Case:
    """`case subject in`, with the patterns and the body of each arm."""

    subject: Word
    arms: tuple[tuple[tuple[Word, ...], Body], ...]


@record
class Compound:
    """`{ body; }` or `(body)`."""

    body: Body
    is_subshell: bool


@record
class Function:
    """The definition of a function."""

    name: str
    body: Node


# Not named tuples: mypy takes minutes to match on a recursive union of those.
Node = Simple | Pipeline | Chain | Branches | For | Case | Compound | Function
Body = tuple[Node, ...]

_END = "the end"
_SEPARATORS = ("\n", ";", "&")
_ARM_ENDS = (";;", ";&", ";;&")
_CLOSERS = ("then", "elif", "else", "fi", "do", "done", "esac", "}", ")", *_ARM_ENDS, _END)


def parse(text: str) -> Iterator[Node]:
    """Yield one command at a time, as a shell reads them: those before a mistake still count. Raises ShellError."""
    return _Parser(text).script()


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = Scanner(text).tokens()
        self._token = Token("\n", Place(1, 0))
        self._depth = 0

    def script(self) -> Iterator[Node]:
        yield from self._commands()
        self._expect(_END)

    def _next(self) -> Token:
        taken = self._token
        self._token = next(self._tokens, Token(_END, taken.place))
        return taken

    def _accept(self, *names: str) -> bool:
        return self._token.bare in names and bool(self._next())

    def _expect(self, name: str) -> None:
        if not self._accept(name):
            raise self._unexpected()

    def _unexpected(self) -> ShellError:
        if self._token.operator == _END:
            return ShellError("it ends in the middle of a command")
        return ShellError(f"line {self._token.place.line} has an unexpected {self._token.bare[:20] or 'word'!r}")

    def _skip(self, *operators: str) -> None:
        while self._token.operator in operators:
            self._next()

    def _commands(self) -> Iterator[Node]:
        self._skip(*_SEPARATORS)
        while self._token.bare not in _CLOSERS:
            yield self._chain()
            self._skip(*_SEPARATORS)

    def _body(self, closer: str | None = None) -> Body:
        body = tuple(self._commands())
        if closer:
            self._expect(closer)
        return body

    def _chain(self) -> Node:
        first, rest = self._pipeline(), []
        while self._token.operator in ("&&", "||"):
            needs = self._next().operator == "&&"
            self._skip("\n")
            rest.append((needs, self._pipeline()))
        return Chain(first, tuple(rest)) if rest else first

    def _pipeline(self) -> Node:
        is_negated = self._accept("!")
        stages = [self._command()]
        while self._accept("|", "|&"):
            self._skip("\n")
            stages.append(self._command())
        return Pipeline(tuple(stages), is_negated) if is_negated or len(stages) > 1 else stages[0]

    def _command(self) -> Node:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ShellError(f"line {self._token.place.line} is nested more than {MAX_NESTING} levels deep")
        if node := self._compound():
            while self._is_redirection():
                self._redirection()
        else:
            node = self._simple()
        self._depth -= 1
        return node

    def _compound(self) -> Node | None:
        keyword = self._token.bare
        if self._accept("(", "{"):
            return Compound(self._body(")" if keyword == "(" else "}"), keyword == "(")
        if self._accept("if"):
            return self._if()
        if self._accept("while", "until"):
            condition = self._body("do")
            condition = condition if keyword == "while" else (Pipeline((Compound(condition, False),), True),)
            return Branches(((condition, self._body("done")),), repeats=True)
        if self._accept("for", "select"):
            return self._for()
        if self._accept("case"):
            return self._case()
        if self._accept("function"):
            return self._function(self._next().word)
        return self._test() if keyword == "[[" else None

    def _if(self) -> Branches:
        arms = [(self._body("then"), self._body())]
        while self._accept("elif"):
            arms.append((self._body("then"), self._body()))
        if self._accept("else"):
            arms.append(((), self._body()))
        self._expect("fi")
        return Branches(tuple(arms))

    def _for(self) -> For:
        name = self._next().bare
        self._skip("\n")
        items = tuple(self._words()) if self._accept("in") else None
        self._skip(*_SEPARATORS)
        self._expect("do")
        return For(name, items, self._body("done"))

    def _words(self) -> Iterator[Word]:
        while not self._token.operator:
            yield self._next().word

    def _case(self) -> Case:
        subject, arms = self._next().word, []
        self._skip("\n")
        self._expect("in")
        self._skip("\n")
        while not self._accept("esac"):
            self._accept("(")
            patterns = list(self._words())
            while self._accept("|"):
                patterns += self._words()
            self._expect(")")
            arms.append((tuple(patterns), self._body()))
            self._skip("\n", *_ARM_ENDS)
        return Case(subject, tuple(arms))

    def _function(self, name: Word) -> Function:
        if self._accept("("):
            self._expect(")")
        self._skip("\n")
        return Function(literal(name), self._command())

    def _test(self) -> Simple:
        """Between `[[` and `]]`, operators are words."""
        place, words = self._token.place, []
        while not self._accept("]]"):
            if (token := self._next()).operator == _END:
                raise self._unexpected()
            if token.operator != "\n":
                words.append(token.word or (Letters(token.operator, True),))
        return Simple(tuple(words), place)

    def _is_redirection(self) -> bool:
        return self._token.operator.startswith(("<", ">", "&>"))

    def _redirection(self) -> Token:
        """With its target as its word."""
        token = self._next()
        if token.document:
            return token
        if self._token.operator:
            raise self._unexpected()
        return token._replace(word=self._next().word)

    def _simple(self) -> Node:
        place, words, redirections = self._token.place, list(self._words()), []
        while self._is_redirection():
            redirections.append(self._redirection())
            words += self._words()
        if not words and not redirections:
            raise self._unexpected()
        if self._token.operator == "(" and len(words) == 1:
            return self._function(words[0])
        document = next((token.document for token in redirections if token.document), None)
        output = next((token.word for token in redirections if token.operator == ">"), ())
        return Simple(tuple(words), place, document, output, any(map(_writes_file, redirections)))


def _writes_file(redirection: Token) -> bool:
    is_output = ">" in redirection.operator and not redirection.operator.endswith("&")
    return is_output and not (literal(redirection.word) or "").startswith("/dev/")
