"""Named architectures, from the table that `tools/networks` measures on the virtual GPU."""

from collections.abc import Mapping
from typing import Any, get_args

from preflight.records.model import Arithmetic, Footprint, ModelSize, NamedNetwork, Pass
from preflight.sizing.model import tables

TABLE = "networks"
SOURCE = "the built-in table"
PIPELINE_AGREEMENT = 0.002  # a pipeline's files hold a few buffers, and some leave out a projection


def size_network(key: str) -> ModelSize:
    """Make the record of one entry."""
    entry = tables.entry(TABLE, key)
    footprints: dict[tuple[Pass, Arithmetic], Footprint] = {
        (kind, arithmetic): Footprint(*measured) if isinstance(measured, list) else Footprint(measured)
        for kind, row in entry["footprints"].items()
        for arithmetic, measured in zip(get_args(Arithmetic), row, strict=True)
    }
    network = NamedNetwork(tuple(entry["input_shape"]), footprints, *entry["linears"])
    return ModelSize(entry["parameters"], SOURCE, network=network, companions=_companions(entry.get("companions", {})))


def network_with(parameters: int) -> ModelSize | None:
    """Recognise weights by their count: of a network, of a denoiser, or of a whole pipeline in one file."""
    if keys := tables.keys_holding(TABLE, f'"parameters":{parameters},'):
        return size_network(keys[0])
    pipelines = (size_network(key) for key in tables.keys(TABLE) if "companions" in tables.entry(TABLE, key))
    for size in pipelines:
        whole = size.parameters + sum(frozen.parameters for _, frozen in size.companions)
        if any(abs(parameters / count - 1) < PIPELINE_AGREEMENT for count in (size.parameters, whole)):
            return size
    return None


def _companions(by_role: Mapping[str, Any]) -> tuple[tuple[str, ModelSize], ...]:
    found = []
    for role, named in by_role.items():
        if isinstance(named, int):
            found.append((role, ModelSize(named, SOURCE)))
        else:
            found.append((role, size_network(next(key for key in tables.keys(TABLE) if named in key.split()))))
    return tuple(found)
