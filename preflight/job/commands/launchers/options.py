"""A program's own options, up to the first word that is none."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from preflight.job.scope import Scope, is_unresolved

ON = "1"  # the value of a switch


class Option(NamedTuple):
    """A value, and how it was given."""

    value: str
    lead: str  # all that was typed before the value: `--nnodes=`, `-N `, `PET_NNODES=`, `#SBATCH --mem=`

    @property
    def name(self) -> str:
        """The option or variable as it was typed."""
        return self.lead.rstrip("= ")

    def line(self, value: object) -> str:
        """Write the option again with another value."""
        return self.lead + shlex.quote(str(value))


class Grammar(NamedTuple):
    """Names have no dashes in front, and `_` for those inside. Any other option takes one value."""

    switches: Collection[str] = ()
    short: Mapping[str, str] = {}
    shortened: Collection[str] = ()  # names that we know, each of which a unique prefix may stand for


class Scanned(NamedTuple):
    """A program's options, and the words after them."""

    options: dict[str, Option]  # the last of a name wins
    rest: tuple[str, ...]
    unresolved: str | None  # a word such as `$ARGS`, which may hold any options
    in_order: list[tuple[str, Option]]


def scan(words: Sequence[str], grammar: Grammar) -> Scanned:
    """Read options up to the first word that is none."""
    found: list[tuple[str, Option]] = []
    unresolved, at = None, 0
    last_script = max((index for index, word in enumerate(words) if word.endswith(".py") or word == "-m"), default=-1)
    while at < len(words):
        word = words[at]
        if word == "--":
            at += 1
            break
        if len(word) > 1 and word.startswith("-"):
            options, used = _option(word, words[at + 1] if at + 1 < len(words) else None, grammar)
            found += options
            at += used
        elif is_unresolved(word) and not word.endswith(".py") and at < last_script:
            unresolved = unresolved or word
            at += 1
        else:
            break
    return Scanned(dict(found), tuple(words[at:]), unresolved, found)


def _option(word: str, following: str | None, grammar: Grammar) -> tuple[list[tuple[str, Option]], int]:
    """What a word sets, and how many words that takes."""
    found = []
    if word.startswith("--"):
        flag, equals, value = word.partition("=")
        name, attached = _full_name(flag[2:].replace("-", "_"), grammar), bool(equals)
    else:
        letters = word[1:]
        while len(letters) > 1 and grammar.short.get(letters[0], letters[0]) in grammar.switches:  # -it
            found.append((grammar.short.get(letters[0], letters[0]), Option(ON, f"-{letters[0]}")))
            letters = letters[1:]
        flag, value, equals = f"-{letters[0]}", letters[1:].removeprefix("="), " "
        name, attached = grammar.short.get(letters[0], letters[0]), len(letters) > 1
    if attached:
        return [*found, (name, Option(value, flag + equals))], 1
    # An option from a newer release may be a switch, so it never swallows the script or another option.
    is_next = following is None or following.startswith("--")
    is_next = is_next or (name not in grammar.shortened and re.fullmatch(r"\S+\.py", following or "") is not None)
    if name in grammar.switches or is_next:
        return [*found, (name, Option(ON if name in grammar.switches else "", f"{flag} "))], 1
    return [*found, (name, Option(following or "", f"{flag} "))], 2


def _full_name(name: str, grammar: Grammar) -> str:
    matches = [known for known in grammar.shortened if known.startswith(name)]
    return matches[0] if len(matches) == 1 and name not in grammar.switches else name


def assignment(word: str) -> tuple[str, str] | None:
    """Return the name and value of a `NAME=value` word."""
    name, equals, value = word.partition("=")
    return (name, value) if equals and name.isascii() and name.isidentifier() else None


def assignments(words: Iterable[str]) -> dict[str, str]:
    """Return the `NAME=value` words among these."""
    return dict(filter(None, map(assignment, words)))


def from_variable(scope: Scope, name: str) -> Option | None:
    """Return a variable that has a value as an option."""
    value = scope.variable(name)
    return Option(value, f"{name}=") if value else None


def whole_number(option: Option | None) -> int | None:
    """Return the option's value if it is a whole number."""
    text = option.value.strip() if option else ""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def take_options(words: Sequence[str], names: Collection[str]) -> tuple[dict[str, Option], tuple[str, ...]]:
    """Pick the long options of these names, each with one value, from anywhere. Return them and the other words."""
    taken, others = {}, []
    remaining = iter(words)
    for word in remaining:
        flag, equals, value = word.partition("=")
        name = flag[2:].replace("-", "_")
        if not flag.startswith("--") or name not in names:
            others.append(word)
        elif equals:
            taken[name] = Option(value, f"{flag}=")
        else:
            taken[name] = Option(next(remaining, ""), f"{flag} ")
    return taken, tuple(others)
