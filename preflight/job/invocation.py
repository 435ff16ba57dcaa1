"""What a launch command hands to the program that trains."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Any

from preflight.records.record import record
from preflight.records.script import ScriptFacts


@record
class Invocation:
    """A program and its arguments, sorted by kind. What they mean is for its dialect to say."""

    _: KW_ONLY
    program: str  # a command (`trl`), a module (`verl.trainer.main_ppo`), or a script's path as it was typed
    subcommand: str = ""  # `dpo` in `trl dpo`
    flags: Mapping[str, list[str]] = field(default_factory=dict)  # without leading dashes; a switch has no values
    overrides: tuple[str, ...] = ()  # `key=value`
    operands: tuple[str, ...] = ()
    configs: tuple[str, ...] = ()  # paths as they were typed
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the script's own, by the name of each flag
    trainer: str = ""  # that the script builds: `transformers.Trainer`, `trl.DPOTrainer`, `lightning.Trainer`
    script: ScriptFacts | None = None  # None where it was not read

    def values(self, *names: str) -> list[str]:
        """Return the values of these flags, whose names are in lower case with underscores."""
        return [value for flag, values in self.flags.items() if plain_name(flag) in names for value in values]


def plain_name(flag: str) -> str:
    """Return a flag's name in lower case with underscores."""
    return flag.lower().replace("-", "_")
