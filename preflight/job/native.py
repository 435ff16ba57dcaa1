"""Our own job keys: in a job file, under `preflight:`, and in `--set`."""

from collections.abc import Iterator, Mapping
from typing import Any

from preflight.inputs import scalars
from preflight.inputs.yaml_reader import read_yaml
from preflight.job.values import parse_value
from preflight.records.errors import InputError
from preflight.records.keys import KEYS, SECTIONS
from preflight.records.settings import Setting
from preflight.records.source import Source
from preflight.records.spelling import nearest

_ENV = "launch.env."


def flatten(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys in our own spelling, with their values as written."""
    for name, value in data.items():
        written = f"{prefix}{name}".strip()
        key = written.lower().replace("-", "_")
        if key.startswith(_ENV):
            yield "launch.env", {written[len(_ENV) :]: value}
        elif isinstance(value, Mapping) and "." not in key and key not in KEYS:
            yield from flatten(value, f"{key}.")
        elif not (key in SECTIONS and scalars.is_empty(value)):
            yield key, value


def without_measurement(data: Mapping[str, Any], source: Source) -> tuple[dict[str, Any], Setting | None]:
    """Take out the `measured` section that `preflight measure` wrote. A user's own key of that name has no schema."""
    section: dict[str, Any] = {}
    rest = {}
    for name, value in data.items():
        if name.lower() == "measured" and isinstance(value, Mapping):
            section |= value
        elif name.lower().startswith("measured."):
            section[name.partition(".")[2]] = value
        else:
            rest[name] = value
    if "schema" not in section:
        return dict(data), None
    return rest, Setting(section, "measured", source)


def is_native(data: Mapping[str, Any]) -> bool:
    """Say whether every key is a job key or a slip of the finger away from one."""
    keys = [key for key, _ in flatten(data)]
    return bool(keys) and all(key in KEYS or any(_is_slip(key, known) for known in KEYS) for key in keys)


def refuse_missing_space(data: Mapping[str, Any], path: str) -> None:
    """Raise InputError for a job key such as `nproc:8`, which YAML takes for text without a space after the colon."""
    for name, value in flatten(data):
        section = name.removeprefix("preflight").lstrip(".")
        words = value.split() if isinstance(value, str) else []
        for written in (section, *(f"{section}.{word}".lstrip(".") for word in words)):
            key, colon, rest = written.partition(":")
            if colon and rest and key in KEYS:
                last = key.rpartition(".")[2]
                raise InputError(f"{path}: {key}: `{last}:{rest}` needs a space; write `{last}: {rest}`")


def _is_slip(key: str, known: str) -> bool:
    """Each part is judged alone, so that `optimizer.lr` and `trainer.precision` stay the user's own."""
    parts, known_parts = key.split("."), known.split(".")
    return len(parts) == len(known_parts) and all(
        _within_edits(part, word, 1 if len(word) < 10 else 2) for part, word in zip(parts, known_parts, strict=True)
    )


def _within_edits(a: str, b: str, edits: int) -> bool:
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    if a == b or edits == 0 or abs(len(a) - len(b)) > edits:
        return a == b
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1:2] + a[:1] + a[2:], b)]
    return any(_within_edits(rest_a, rest_b, edits - 1) for rest_a, rest_b in rests)


def read_settings(data: Mapping[str, Any], where: Source) -> dict[str, Setting]:
    """Read job keys, and refuse any other. `where` is the file or the flag."""
    settings: dict[str, Setting] = {}
    for key, written in flatten(data):
        if key not in KEYS:
            raise InputError(f"{where}: {scalars.shown(key)} is not a job key; {_suggestion(key)}")
        if scalars.is_empty(written):
            continue
        try:
            value = parse_value(key, written)
        except ValueError as error:
            raise InputError(f"{where}: {key} is {scalars.shown(written)}; write {error}") from None
        if key == "launch.env" and key in settings:
            value = settings[key].value | value
        elif key in settings and settings[key].value != value:
            raise InputError(f"{where}: {key} is given twice; keep one")
        settings[key] = Setting(value, "stated", where)
    return settings


def _suggestion(key: str) -> str:
    same_name = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
    slips = [known for known in KEYS if _is_slip(key, known)]
    return f"the nearest is {nearest(key, slips or same_name or KEYS, cutoff=0)}"


def read_assignment(assignment: str) -> dict[str, Setting]:
    """Read one `--set KEY=VALUE`."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise InputError(f"--set {scalars.shown(assignment)}: write KEY=VALUE, such as train.batch_size=8")
    is_text = key in KEYS and KEYS[key].kind in ("path", "text")
    try:
        value = next(iter(read_yaml(text)[0]), None)
    except ValueError as error:
        if not is_text:
            raise InputError(f"--set {key}: the value is not valid YAML: {error}") from None
        value = text  # a glob such as *.npy
    if is_text and value is not None and not text.startswith(("'", '"')):
        value = text
    return read_settings({key: value}, Source("option", "--set"))
