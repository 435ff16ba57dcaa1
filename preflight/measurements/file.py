"""A measurement as plain values: the `measured` section of a job file, and a part of each cache entry."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preflight.inputs import scalars
from preflight.inputs.records import RecordReader, field_names, lowered, plain
from preflight.inputs.secrets import redacted_data
from preflight.job.values import parse_value
from preflight.records.errors import InputError
from preflight.records.keys import KEYS
from preflight.records.measurement import Fingerprint, GpuUse, HostUse, Measurement, RunOutcome
from preflight.records.source import Source

SCHEMA = 2
HEADING = "# Written by `preflight measure`. Sizes are bytes. Check with it: preflight --config THIS_FILE\n"

_PARTS = {"outcome": RunOutcome, "host": HostUse, "gpu": GpuUse, "fingerprint": Fingerprint}


def measurement_data(measurement: Measurement) -> dict[str, Any]:
    """Return the values that `read_measurement` reads back, ready for `json.dumps`."""
    return {"schema": SCHEMA, **redacted_data(plain(measurement))}


def job_file_text(measurement: Measurement, path: str) -> str:
    """Return a job file that holds this measurement, as JSON or YAML by the name that it will have."""
    import yaml

    data = {"measured": measurement_data(measurement)}
    if path.lower().endswith(".json"):
        return json.dumps(data, indent=2) + "\n"
    return HEADING + yaml.safe_dump(data, sort_keys=False, default_flow_style=None)


def read_measurement(written: Mapping[str, Any], source: Source) -> Measurement:
    """Read a measurement of any release so far. Raises InputError, naming `source`, for a key that is not valid."""
    data = lowered(written)
    schema = data.pop("schema", 1)
    if schema in (1, "1"):
        data = _from_schema_1(data)
    elif schema not in (SCHEMA, str(SCHEMA)):
        cure = f"write {SCHEMA} by measuring again, or upgrade preflight"
        raise InputError(f"{source}: measured.schema is {scalars.shown(schema)}; {cure}")
    reader = RecordReader("a key of a measurement", {"job keys": _job_values, int: _number_or_size})
    try:
        measurement: Measurement = reader.read(Measurement, data, "measured")
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None
    return replace(measurement, source=source)


def _from_schema_1(flat: dict[str, Any]) -> dict[str, Any]:
    """Sort the first schema's flat keys into their parts. One that it never had is left for the reader to refuse."""
    renamed = {"seen": "observed_settings", "given": "given_settings", "files": "digests"}
    data: dict[str, Any] = {part: {} for part in _PARTS}
    modules = flat.pop("modules", None)
    for old_name, value in flat.items():
        name = renamed.get(old_name, old_name.removeprefix("gpu_"))
        part = next((part for part, record in _PARTS.items() if name in field_names(record)), None)
        (data[part] if part else data)[name] = value
    files = data["fingerprint"].get("digests") or {}
    if isinstance(files, Mapping) and isinstance(modules, Mapping):
        data["fingerprint"]["digests"] = {**files, **modules}
    return data


def _number_or_size(written: Any) -> int:
    if isinstance(written, str) and written.rstrip()[-1:].isalpha():
        return scalars.size(written)
    return scalars.integer(written, most=scalars.LARGEST)


def _job_values(written: Any) -> dict[str, Any]:
    if not isinstance(written, Mapping) or not all(key in KEYS for key in written):
        raise ValueError("a mapping of job keys to values, such as {train.batch_size: 8}")
    return {key: parse_value(key, value) for key, value in written.items()}
