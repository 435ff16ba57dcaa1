"""A config of the user's own invention: our job keys where it happens to use them, and guesses for the rest."""

import os
from dataclasses import replace

from preflight.inputs.files import read_text
from preflight.job.dialects import guessing
from preflight.job.dialects.toolkit import references
from preflight.job.dialects.toolkit.draft import Draft
from preflight.job.dialects.toolkit.tree import COMMAND, Entry, Tree, laid_over
from preflight.job.values import parse_value
from preflight.records.errors import InputError
from preflight.records.keys import KEYS
from preflight.records.spec import Note
from preflight.records.units import MiB

_BASE_KEYS = ("_base_", "base", "base_config", "inherit", "inherit_from", "extends", "include", "includes")
_NEVER_THEIRS = ("ignore", "launch.env")
# Below this, a bare number is in a unit of the user's own, as in `resources: {memory: 32}`.
_LEAST = {"resources.memory": MiB, "resources.shm": MiB, "model.params": 10_000, "model.trainable_params": 10_000}


def read(draft: Draft) -> None:
    tree = draft.tree
    entries = _with_bases(draft, tree, {os.path.realpath(tree.file)}, references.Budget(tree.file))
    read_keys(draft.on(replace(tree, entries=entries)))


def read_keys(draft: Draft) -> None:
    guesses = Draft(draft.tree, draft.framework)
    guessing.guess(guesses)
    overridden = {key for key, setting in guesses.settings.items() if setting.source.file == COMMAND}
    for key in KEYS:
        if key not in draft.settings and not key.startswith(_NEVER_THEIRS):
            _read_job_key(draft, key, key in overridden)
    variables = draft.tree.section("launch.env")
    entries = filter(None, map(variables.entry, variables.names()))
    written = {entry.parts[-1].rpartition(".")[2]: entry.value for entry in entries}
    if written and not any(isinstance(value, list | dict) for value in written.values()):
        draft.state("launch.env", parse_value("launch.env", written), "launch.env")
    guessing.guess(draft)


def _read_job_key(draft: Draft, key: str, is_overridden: bool) -> None:
    """A value that is not one of ours (`train.loss: mse`) shows that the key is theirs after all."""
    entry = draft.tree.entry(key)
    if not entry or (is_overridden and entry.file != COMMAND):
        return
    attempt = Draft(draft.tree, draft.framework)
    attempt.read(key, key)
    if key in attempt.settings and (key not in _LEAST or attempt.value(key) >= _LEAST[key]):
        draft.settings[key] = attempt.settings[key]
        draft.spell_as(key, key)


def _with_bases(draft: Draft, tree: Tree, above: set[str], budget: references.Budget) -> dict[str, Entry]:
    """The tree over the files that it inherits from, as in Detectron2 and OpenMMLab."""
    entries: dict[str, Entry] = {}
    for name in _BASE_KEYS:
        written = tree.get(name)
        for path in written if isinstance(written, list) else [written]:
            if not (isinstance(path, str) and path.lower().endswith((".yaml", ".yml", ".json", ".toml"))):
                continue
            budget.spend(files=1)
            found = references.first_that(os.path.isfile, [os.path.join(os.path.dirname(tree.file), path), path])
            if not found:
                draft.notes.append(Note(f"{tree.source(name)}: {path}: no such file", "check the base config's path"))
            elif os.path.realpath(found) in above:
                raise InputError(f"{tree.source(name)}: {path} inherits from itself; remove the cycle")
            else:
                budget.spend(length=len(text := read_text(found)))
                base = references.tree_of(text, os.path.normpath(found))
                entries = laid_over(entries, _with_bases(draft, base, above | {os.path.realpath(found)}, budget))
    return laid_over(entries, tree.entries)
