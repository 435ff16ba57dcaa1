"""What the probes are asked to look at."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from preflight.records.reading import Reading


class Target(NamedTuple):
    reading: Reading  # names the output folder, the interpreter and the extensions that the job needs
    environ: Mapping[str, str]
    python: str | None = None  # `--python`
    sysroot: str | None = None  # `--sysroot`

    def path(self, absolute: str) -> str:
        """Where a path under /proc, /sys, /etc or /mnt is read."""
        return os.path.join(self.sysroot, absolute.lstrip("/")) if self.sysroot else absolute
