"""What is declared about a job key."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Any, Literal, NamedTuple

from preflight.records.record import record

Resource = Literal["host", "shm", "gpu", "disk"]
RESOURCES: tuple[Resource, ...] = ("host", "shm", "gpu", "disk")


class Either(NamedTuple):
    """Two values of which the cheaper depends on the rest of the job."""

    first: Any
    second: Any


@record
class Key:
    """One job key. Everything that treats keys differently asks these fields, and keeps no list of its own."""

    _: KW_ONLY
    default: Any
    kind: str | tuple[Any, ...]  # the name of a parser in `job/values.py`, or the choices
    meaning: str
    # The value that needs the least of each resource. While the key is a guess, `low` is worked out with it.
    cheapest: Mapping[Resource, Any] = field(default_factory=dict)
    opt_in: bool = False  # nobody has it without asking, so its default is certain whatever the job's format
    follows: str = ""  # its default is worked out from this key, and is as certain as that
    shapes_step: bool = False  # a traced step no longer holds once it changes
    scales: bool = False  # a measurement is scaled to a new value, and still holds
    keeps_measurement: bool = False  # a measurement holds whatever its value
    adds_up: bool = False  # a later source adds to the names or variables of an earlier one
    describes: bool = False  # it tells what the model or the dataset is
    tells_default: bool = False  # its default moves an estimate so much that the report mentions it


def key(default: Any, kind: str | tuple[Any, ...], meaning: str, **declared: Any) -> Any:
    """Declare a field of a section as a job key."""
    entry = Key(default=default, kind=kind, meaning=meaning, **declared)
    if isinstance(default, Mapping):  # dataclasses refuse it as a plain default
        return field(default_factory=lambda: default, metadata={"key": entry})
    return field(default=default, metadata={"key": entry})


def everywhere(value: Any) -> dict[Resource, Any]:
    """Say that one value is the cheapest for every resource."""
    return dict.fromkeys(RESOURCES, value)
