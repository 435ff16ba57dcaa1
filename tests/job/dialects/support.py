"""Reading a sample config, changed as a test needs."""

import json
import shlex
from pathlib import Path

from preflight.fixes.writing import can_apply, spell
from preflight.inputs.documents import load_document
from preflight.job.commands.reader import read_command
from preflight.job.configs import read_config
from preflight.job.merge import merge
from preflight.job.native import read_settings
from preflight.job.scope import Scope
from preflight.records.spec import JobSpec
from tests.support import SET, context_for, overlay

SAMPLES = {path.stem: path for path in sorted((Path(__file__).parent / "samples").iterdir())}


def nested(dotted):
    data = {}
    for name, value in dotted.items():
        for part in reversed(name.split(".")):
            value = {part: value}
        data = overlay(data, value)
    return data


def data_of(sample):
    return load_document(str(SAMPLES[sample])).data


def write(name, content):
    """In the working directory, which is the test's own. JSON is YAML too."""
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return str(path)


def config(sample, changes=None):
    return write(f"{sample}.yaml", overlay(data_of(sample), nested(changes or {})))


def context(*paths, overrides=(), machine=None, **flags):
    specs = [read_config(str(path), overrides) for path in paths]
    settings = read_settings({f"launch.{name}": value for name, value in flags.items()}, SET)
    return context_for(merge(*specs, JobSpec(settings)), machine)


def launched(line, machine=None, **variables):
    return context_for(read_command(shlex.split(line), Scope(variables)), machine)


def fix(ctx, changes):
    """The lines that a report would print, or None where the framework cannot make the change."""
    changed = ctx.what_if(changes).job
    return spell(changes, ctx.job, changed) if can_apply(changes, changed) else None


def job_of(sample, changes=None, **options):
    return context(config(sample, changes), **options).job


def check(job, expected):
    found = {key: job.value(key) for key in expected}
    assert found == expected, found


def said(job):
    return "\n".join([*(note.text for note in job.notes), *(part.what for part in job.unmodelled)])


def shown(setting):
    return setting.value, setting.origin, str(setting.source)
