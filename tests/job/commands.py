"""Reading launch commands, job scripts and manifests in tests. They all run in a scratch folder."""

import shlex
from pathlib import Path
from textwrap import dedent

import pytest

from preflight.job.configs import read_config
from preflight.job.launchers import read_command
from preflight.job.scope import Scope
from tests.support import context_for


def write(name, text=""):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(dedent(text).lstrip("\n"))
    return name


def command(line, **environment):
    return read_command(shlex.split(line), Scope(environment))


def config(name, text, **environment):
    return read_config(write(name, text), scope=Scope(environment))


def values(reading, *keys):
    return tuple(reading.value(key) for key in keys)


def origin(reading, key):
    return reading.settings[key].origin


def warnings(reading):
    return [note.text for note in reading.notes if note.fix]


def line_for(reading, key, value):
    """What a fix would tell the user to write."""
    return reading.spellings[key](value, context_for(reading).what_if({key: value}).job)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
