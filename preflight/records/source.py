"""Where a job, or one of its values, came from."""

from typing import Literal

from preflight.records.record import record

SourceKind = Literal[
    "option",  # one of ours: `--set`, `--nproc`, an argument of `run_checks`, a fix that is being tried
    "job file",  # a file of our job keys, or a `preflight:` section
    "measurement",
    "config",  # a framework's file, or one of the user's own design
    "command",  # a launch command, a job script or a manifest
    "script",  # the training script
    "environment",  # a launcher's variables
    "default",
]


@record
class Source:
    """A place that a user can look at. Code asks the fields; the text is only for showing."""

    kind: SourceKind
    name: str = ""  # the key, flag or variable as it is written there, or whose default it is
    file: str = ""
    line: int | None = None
    remark: str = ""  # how the value follows from what is written: `one per visible GPU`

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return ": ".join(part for part in (place, self.name, self.remark) if part)

    def with_remark(self, remark: str) -> "Source":
        """Return the source of a value that follows from this one."""
        return Source(self.kind, self.name, self.file, self.line, remark)
