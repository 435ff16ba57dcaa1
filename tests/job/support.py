"""Reading launch commands, job scripts and manifests in tests. They all run in a scratch folder."""

import shlex
from pathlib import Path
from textwrap import dedent

import pytest

from preflight.job.commands.files import read_file
from preflight.job.commands.reader import read_command
from preflight.job.scope import Scope
from tests.support import context_for


def write(name, text=""):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(text).lstrip("\n"))
    return name


def command(line, **environment):
    Path("train.py").touch()
    return read_command(shlex.split(line), Scope(environment))


def config(name, text, **environment):
    Path("train.py").touch()
    return read_file(write(name, text), scope=Scope(environment))


def values(spec, *keys):
    return tuple(spec.value(key) for key in keys)


def origin(spec, key):
    return spec.settings[key].origin


def warnings(spec):
    return [note.text for note in spec.notes if note.fix]


def line_for(spec, key, value):
    """What a fix would tell the user to write."""
    return spec.spellings[key](value, context_for(spec).what_if({key: value}).job)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
