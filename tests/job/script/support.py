"""Reading a script that is written on the spot."""

import shlex

from preflight.job import read_job
from preflight.records.request import Request
from tests.job.support import write


def read(text, arguments="", launcher="python"):
    write("train.py", text)
    return read_job(Request(command=(*shlex.split(launcher), "train.py", *shlex.split(arguments)), machine="m.yaml"))


def setting(spec, key):
    found = spec.settings.get(key)
    return found and (found.value, found.origin)
