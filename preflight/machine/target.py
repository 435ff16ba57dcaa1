"""What the probes are asked to look at."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from preflight.records.spec import JobSpec


class Target(NamedTuple):
    """The job, our variables, and the options that redirect a probe."""

    spec: JobSpec  # names the output folder, the interpreter and the extensions that the job needs
    environ: Mapping[str, str]
    python: str | None = None  # `--python`
    sysroot: str | None = None  # `--sysroot`
    reads_gpus: bool = True  # False under `--gpu`, which replaces them

    @property
    def is_linux(self) -> bool:
        """Whether there is a /proc to read."""
        return sys.platform == "linux" or self.sysroot is not None

    @property
    def job_environ(self) -> dict[str, str]:
        """Our variables as the job changes them. Its `PYTHONPATH=src:$PYTHONPATH` may reach us unexpanded."""
        removed = self.spec.value("launch.unset") or ()
        variables = {name: text for name, text in self.environ.items() if name not in removed}
        for name, text in {**self.spec.exported, **self._assigned}.items():
            if "\0" not in text:
                before = variables.get(name, "")
                variables[name] = text.replace(f"${{{name}}}", before).replace(f"${name}", before)
        return variables

    @property
    def _assigned(self) -> dict[str, str]:
        """`launch.env`, but for the loader's variables where a script sets them: its process has started by then."""
        setting = self.spec.settings.get("launch.env")
        if setting is None:
            return {}
        is_late = setting.source.kind == "script"
        return {name: text for name, text in setting.value.items() if not (is_late and name.startswith("LD_"))}

    def path(self, absolute: str) -> str:
        """Where a path under /proc, /sys, /etc or /mnt is read."""
        return os.path.join(self.sysroot, absolute.lstrip("/")) if self.sysroot else absolute
