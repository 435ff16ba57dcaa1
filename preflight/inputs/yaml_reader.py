"""YAML to plain values, built from PyYAML's events.

Its own loaders recurse without a bound, refuse the custom tags that training configs carry, and follow YAML 1.1,
where `1e9` is text, `010` is 8 and `1:4` is 64.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from preflight.inputs.scalars import WrittenFloat

MAX_DEPTH = 100
MAX_VALUES = 500_000  # with aliases expanded
ARITHMETIC = "hyperpyyaml.ref"  # the resolver that stands for a `!ref` with an operator in it

_WORDS = {"": None, "~": None, "null": None, "true": True, "yes": True, "on": True}
_WORDS |= {"false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[+-]?[0-9][0-9_]{0,99}")
_FLOAT = re.compile(r"[+-]?([0-9][0-9_]{0,99}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Malformed(ValueError):
    """The text cannot be read; the message says where and why."""


def read_yaml(text: str) -> tuple[list[Any], list[str]]:
    """Return its documents, and the keys that some mapping holds twice."""
    builder = _Builder(yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    try:
        return list(builder.documents()), builder.repeated
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        indent = re.match(r"\s*", "".join(text.split("\n")[line : line + 1]))
        cure = "; indent with spaces, not tabs" if indent and "\t" in indent[0] else ""
        raise Malformed(f"line {line + 1}: {error.problem}{cure}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise Malformed(str(error).splitlines()[0]) from None


def yaml_value(value: Any) -> str:
    """Return one line of YAML that reads back as the value."""
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z/][\w./+-]*", value) and value.lower() not in _WORDS:
        return value
    return json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False)


def _reference(written: str) -> str:
    """Write HyperPyYAML's `!ref <loader[size]> * 2` as OmegaConf's references are, so that one reader follows both."""
    pattern = r"<([\w.\[\]-]{1,200})>"
    text = re.sub(pattern, lambda found: "${" + found[1].replace("[", ".").replace("]", "") + "}", written)
    is_arithmetic = re.fullmatch(r"[\d\s.()*/+-]+", re.sub(pattern, "", written))
    return f"${{{ARITHMETIC}:{text}}}" if is_arithmetic else text


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _scalar(event: yaml.ScalarEvent) -> Any:
    written: str = event.value
    if event.tag in ("!ref", "!copy"):
        return _reference(written)
    if event.tag == "!PLACEHOLDER":
        return "???"
    typed = (event.tag or "").endswith((":int", ":float", ":bool", ":null"))
    if not typed and (event.style or event.tag):
        return written
    if written.lower() in _WORDS:
        return _WORDS[written.lower()]
    if _INTEGER.fullmatch(written):
        return int(written.replace("_", ""))
    return WrittenFloat(written) if _FLOAT.fullmatch(written) else written


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.repeated: list[str] = []
        self._events = events
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # the value, its weight and its height
        self._values = 0
        self._deepest = 0

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._node(event, 0)

    def _grow(self, event: Any, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if self._values > MAX_VALUES:
            raise Malformed(f"more than {MAX_VALUES:,} values once aliases are expanded")
        if depth > MAX_DEPTH:
            raise Malformed(f"line {_line(event)}: nested more than {MAX_DEPTH} levels deep")

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Malformed(f"line {_line(event)}: *{event.anchor} names no finished anchor")
            value, weight, height = self._anchors[event.anchor]
            self._grow(event, weight, depth + height)
            return value
        values_before, deepest_before = self._values, self._deepest
        self._deepest = depth
        self._grow(event, 1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = list(self._children(depth))
        else:
            value = self._mapping(depth)
            if (event.tag or "").startswith(("!new:", "!name:")):  # HyperPyYAML's class, with these arguments
                value.setdefault("type", event.tag.partition(":")[2])
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - values_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _children(self, depth: int) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        children = self._children(depth)
        for key, value in zip(children, children, strict=True):
            if key == "<<":
                for base in reversed(value if isinstance(value, list) else [value]):
                    inherited.update(base if isinstance(base, dict) else {})
                continue
            if (name := str(key)) in own:
                self.repeated.append(name)
            own[name] = value
        return inherited | own
