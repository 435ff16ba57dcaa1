"""A config of the user's own invention: our job keys where it happens to use them, and guesses for the rest."""

from dataclasses import replace

from preflight.job.dialects import deepspeed, guessing
from preflight.job.dialects.toolkit.bases import project_defaults
from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.job.values import parse_value
from preflight.records.keys import KEYS

_NEVER_THEIRS = ("ignore", "launch.env", "model.config", "train.framework")
# Below this, a bare number is in a unit of the user's own, as in `model: {params: 7}`.
_LEAST = {"model.params": 10_000, "model.trainable_params": 10_000}


def read(reader: ConfigReader) -> None:
    """Read any config or flags, over the file of defaults that the project may keep."""
    tree = reader.tree
    if tree.call.program and (defaults := project_defaults(tree)):
        reader = reader.on(replace(tree, defaults={**tree.defaults, **defaults}))
    read_keys(reader)


def read_keys(reader: ConfigReader) -> None:
    """Fill in the job keys that are still open."""
    deepspeed.follow_flag(reader)
    guesses = reader.trial()
    guessing.guess(guesses)
    overridden = {key for key, setting in guesses.settings.items() if setting.source.kind == "command"}
    for key in KEYS:
        if key not in reader.settings and key not in _NEVER_THEIRS and reader.tree.has(key):
            _read_job_key(reader, key, key in overridden)
    variables = reader.tree.section("launch.env")
    entries = filter(None, map(variables.entry, variables.names()))
    written = {entry.parts[-1].rpartition(".")[2]: entry.value for entry in entries}
    if written and not any(isinstance(value, list | dict) for value in written.values()):
        reader.state("launch.env", parse_value("launch.env", written), "launch.env")
    guessing.guess(reader)


def _read_job_key(reader: ConfigReader, key: str, is_overridden: bool) -> None:
    """A value that is not one of ours (`train.loss: mse`) shows that the key is theirs after all."""
    entry = reader.tree.entry(key)
    if not entry or (is_overridden and not entry.is_from_command):
        return
    attempt = reader.trial()
    attempt.read(key, key)
    if key in attempt.settings and (key not in _LEAST or attempt.value(key) >= _LEAST[key]):
        reader.settings[key] = attempt.settings[key]
        reader.spell_as(key, key)
