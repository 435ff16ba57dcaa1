"""Configs and flags in other people's formats, recognised by their keys and by the program that takes them."""

from dataclasses import replace
from importlib import import_module

from preflight.inputs.documents import Document
from preflight.job.dialects.recognise import OWN, Dialect, dialect_of, is_hydra
from preflight.job.dialects.toolkit import arguments
from preflight.job.dialects.toolkit.bases import with_bases
from preflight.job.dialects.toolkit.reader import ConfigReader
from preflight.job.dialects.toolkit.tree import Tree, entries_of, laid_over
from preflight.job.dialects.unrelated import speaks_of_training, what_else
from preflight.job.invocation import Invocation
from preflight.job.scope import Scope
from preflight.records.errors import InputError
from preflight.records.job import Job
from preflight.records.settings import Note
from preflight.records.source import Source
from preflight.records.spec import JobSpec

# Any program may have these, so they alone do not make a file a training config.
_COMMON_KEYS = ("train.output_dir", "loader.num_workers", "dataset.cache", "train.compile", "train.seq_len")


def read_foreign(document: Document, call: Invocation, scope: Scope, has_own_section: bool = False) -> JobSpec:
    """Read a config with the command's flags and overrides. Raises InputError for a file that is no training config."""
    path = document.path
    written = Tree(entries_of(document.data, path), path, document.format, scope.beside(path), call)
    tree = replace(written, entries=laid_over(written.entries, arguments.command_entries(call, scope)))
    notes: list[Note] = []
    whole = _with_included_files(tree, notes)
    dialect = dialect_of(whole)
    if dialect.file_wins:
        whole = replace(whole, entries=laid_over(whole.entries, written.entries))
    name = "Hydra" if is_hydra(tree) and not dialect.programs else dialect.name
    may_be_refused = name == OWN.name and not has_own_section
    if may_be_refused and (kind := what_else(written)):
        raise InputError(f"{path}: this is not a training config: it looks like {kind}")
    reader = _read(dialect, whole, notes)
    if may_be_refused:
        _require_training_keys(reader)
    elif name == "Hydra" and not reader.settings and not reader.notes and not speaks_of_training(whole):
        replace(reader, program=name).does_not_train("one part of a tree")
    return _spec(reader, Source("config", f"{path} ({name})"))


def read_arguments(call: Invocation, scope: Scope) -> JobSpec:
    """Read a command that names no config. Flags that we do not know are ignored."""
    syntax = "word" if len(call.overrides) > len(call.flags) else "flag"
    tree = Tree(arguments.command_entries(call, scope), arguments.place_of(call, scope), syntax, scope, call)
    dialect = dialect_of(tree)
    return _spec(_read(dialect, replace(tree, syntax=dialect.command_syntax or syntax), []))


def _with_included_files(tree: Tree, notes: list[Note]) -> Tree:
    if not isinstance(tree.get("defaults"), list) and not is_hydra(tree):
        return replace(tree, entries=with_bases(tree, notes))
    from preflight.job.dialects.toolkit.composition import compose

    composed = compose(tree)
    notes += composed.notes
    # With several files, an override in the command is the one place that is sure to win.
    is_split = len({entry.file for entry in composed.entries.values()}) > 1
    return replace(tree, entries=composed.entries, syntax="hydra" if is_split else tree.syntax)


def _read(dialect: Dialect, tree: Tree, missing_files: list[Note]) -> ConfigReader:
    tree = replace(tree, defaults=arguments.script_defaults(tree.call))
    reader = ConfigReader(dialect.name, tree.scope, tree=tree)
    reader.notes += missing_files
    reader.doubts += [note.text for note in missing_files]
    import_module(f"{__name__}.{dialect.module}").read(reader)
    if dialect.framework and reader.settings:
        reader.assume("train.framework", dialect.framework, f"these are {dialect.name}'s keys")
    return reader


def _require_training_keys(reader: ConfigReader) -> None:
    if reader.notes or any(key not in _COMMON_KEYS for key in reader.settings):
        return
    path = reader.tree.file
    if not speaks_of_training(reader.tree):
        raise InputError(
            f"{path}: this is not a training config: no key names a batch size, a model, a dataset or an optimizer; "
            "if it is one, add what it lacks under `preflight:`"
        )
    reader.notes.append(Note(f"no key of {path} tells the job's size; add job keys under `preflight:`"))


def _spec(reader: ConfigReader, *sources: Source) -> JobSpec:
    reader.cannot_change(*reader.fixed)
    for key, setting in reader.settings.items():
        if setting.origin == "stated":
            reader.spellings.setdefault(key, _in_words_only)
    return reader.spec(sources=sources)


def _in_words_only(value: object, job: Job) -> str:
    """Our own name for a key would mean nothing in their file."""
    return ""
