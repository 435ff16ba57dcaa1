"""Hydra trees: composed as Hydra does, then read as whatever the result is."""

from dataclasses import replace

from preflight.job.dialects import guessing, lightning, read_as
from preflight.job.dialects.recognise import DIALECTS, dialect_of, is_lightning_trainer, speaks_of_training
from preflight.job.dialects.toolkit.composition import compose
from preflight.job.dialects.toolkit.draft import Draft


def read(draft: Draft) -> None:
    composed = compose(draft.tree)
    draft.notes += composed.notes
    draft.doubts += [note.text for note in composed.notes]
    # With several files, an override in the command is the one place that is sure to win.
    is_split = len({entry.file for entry in composed.entries.values()}) > 1
    tree = replace(draft.tree, entries=composed.entries, syntax="word" if is_split else draft.tree.syntax)
    draft = draft.on(tree)
    if tree.has("_target_") and is_lightning_trainer(tree):  # a file of the `trainer` group, alone
        lightning.read_trainer(draft, "default")
        guessing.guess(draft)
        return
    dialect = dialect_of(tree, tuple(dialect for dialect in DIALECTS if dialect.module != "hydra"))
    read_as(dialect, replace(draft, framework=dialect.name))
    if not draft.settings and not draft.notes and not speaks_of_training(tree):
        draft.does_not_train("one part of a tree")
