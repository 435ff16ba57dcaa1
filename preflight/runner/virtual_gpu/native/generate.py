"""Writes the C source of the stubs that calls.txt lists. setup.py runs this when it builds the library."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Stub(NamedTuple):
    """A function whose whole answer is one value."""

    name: str
    answer: str  # its section's heading
    outputs: tuple[int, ...]  # the arguments that get the value, counted from 1


def stubs() -> Iterator[Stub]:
    """Read calls.txt."""
    text = re.sub(r"#.*", "", Path(__file__).with_name("calls.txt").read_text())
    for answer, words in re.findall(r"\[(.*)\]([^[]*)", text):
        for word in words.split():
            pattern, *outputs = word.split(":")
            for name in _expand(pattern):
                yield Stub(name, answer, tuple(map(int, outputs)))


def _expand(pattern: str) -> list[str]:
    """Expand braces as a shell does."""
    group = re.search(r"{([^{}]*)}", pattern)
    if not group:
        return [pattern]
    before, after = pattern[: group.start()], pattern[group.end() :]
    return [name for choice in group[1].split(",") for name in _expand(before + choice + after)]


def _definition(stub: Stub) -> str:
    if stub.answer == "unanswered":
        return f'int {stub.name}(void) {{ return unanswered("{stub.name}"); }}'
    if stub.answer.startswith("return "):
        return f"long {stub.name}(void) {{ {stub.answer}; }}"
    kind, value = stub.answer.split(" = ")
    arguments = ", ".join(f"void *a{position}" for position in range(1, max(stub.outputs) + 1))
    writes = " ".join(f"if (a{position}) *({kind} *)a{position} = {value};" for position in stub.outputs)
    return f"int {stub.name}({arguments}) {{ {writes} return SUCCESS; }}"


def source() -> str:
    """Return the C file."""
    head = ['#include "device.h"', '#pragma GCC diagnostic ignored "-Wunused-parameter"']
    return "\n".join([*head, *map(_definition, stubs()), ""])
