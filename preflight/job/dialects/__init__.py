"""Configs in other people's formats, recognised by content."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

from preflight.inputs.documents import Document
from preflight.job.dialects.recognise import DIALECTS, OWN, Dialect, dialect_of, speaks_of_training, what_else
from preflight.job.dialects.toolkit.draft import Draft
from preflight.job.dialects.toolkit.tree import Tree, entries_of, laid_over, overrides_of
from preflight.records.errors import InputError
from preflight.records.spec import JobSpec, Note

# Any program may have these, so they alone do not make a file a training config.
_COMMON_KEYS = ("train.output_dir", "loader.num_workers", "dataset.cache", "train.compile", "train.seq_len")


def read_foreign(document: Document, overrides: Sequence[str] = (), has_own_section: bool = False) -> JobSpec:
    """`overrides` are `key=value` words in the file's own dotted key names."""
    path = document.path
    written = Tree(entries_of(document.data, path), path, document.format)
    tree = replace(written, entries=laid_over(written.entries, overrides_of(overrides)))
    dialect = dialect_of(tree)
    if dialect.file_wins:
        tree = replace(tree, entries=laid_over(tree.entries, written.entries))
    may_be_refused = dialect is OWN and not has_own_section
    if may_be_refused and (kind := what_else(written)):
        raise InputError(f"{path}: this is not a training config: it looks like {kind}")
    draft = _read(dialect, tree)
    says_something = draft.notes or any(key not in _COMMON_KEYS for key in draft.settings)
    if may_be_refused and not says_something and not speaks_of_training(tree):
        raise InputError(
            f"{path}: this is not a training config: no key names a batch size, a model, a dataset or an optimizer; "
            "if it is one, add what it lacks under `preflight:`"
        )
    if may_be_refused and not says_something:
        draft.notes.append(Note(f"no key of {path} tells the job's size; add job keys under `preflight:`"))
    return draft.spec(f"{path} ({dialect.name})")


def read_flags(flags: Mapping[str, Any], where: str) -> JobSpec:
    """A script's `--name value` flags; a bare switch is True. `where` is the script. Unknown flags are ignored."""
    tree = Tree(entries_of({name.lstrip("-"): value for name, value in flags.items()}, where), where, "flag")
    dialect = dialect_of(tree, tuple(dialect for dialect in DIALECTS if dialect.takes_flags))
    return _read(dialect, tree).spec(where if dialect is OWN else f"{where} ({dialect.name})")


def _read(dialect: Dialect, tree: Tree) -> Draft:
    draft = Draft(replace(tree, command_syntax=dialect.command_syntax), dialect.name)
    read_as(dialect, draft)
    return draft


def read_as(dialect: Dialect, draft: Draft) -> None:
    import_module(f"{__name__}.{dialect.module}").read(draft)
