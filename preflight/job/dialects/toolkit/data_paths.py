"""The keys that take either a dataset's name on the Hub or its path."""

import re
from typing import Any

from preflight.job.dialects.toolkit.reader import ConfigReader

_PLAINLY_LOCAL = r"^[./~]|/$|^data(sets?)?/|\.(jsonl?|csv|tsv|txt|npy|npz|parquet|arrow)$"


def is_local_path(written: Any) -> bool:
    """Say whether a value can only be a path: `cifar10` and `org/name` are names."""
    if not isinstance(written, str) or re.search("://|:.*=", written):
        return False
    return re.search(_PLAINLY_LOCAL, written) is not None


def read_local_data(reader: ConfigReader, *names: str) -> None:
    """Read the dataset's path where the keys name just one, and else the first of their paths that is missing."""
    given: list[tuple[str, Any]] = []
    for name in names:
        written = reader.tree.get(name)
        if isinstance(written, list):
            given += [(name, item) for item in written]
        elif written is not None:
            given.append((name, written))
    for name, written in given:
        if not is_local_path(written):
            continue
        path = re.sub(r"#\d+$", "", written)  # swift's number of samples
        is_missing = not re.search(r"[*?\[]", path) and not reader.scope.find(path)
        if len(given) == 1 or is_missing:
            reader.state("dataset.path", path, name)
            return
