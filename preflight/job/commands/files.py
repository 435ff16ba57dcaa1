"""Reading one `--config` file, whatever kind it is."""

import os

from preflight.inputs.documents import parse_document
from preflight.inputs.files import read_text
from preflight.job.commands import kinds
from preflight.job.configs import read_config
from preflight.job.merge import merge
from preflight.job.scope import Scope
from preflight.records.spec import JobSpec


def read_file(path: str, scope: Scope) -> JobSpec:
    """Return the job that a config, a job script or a manifest describes."""
    text = read_text(path)
    spec = _read_launch_file(path, text, scope)
    if spec is None:
        return read_config(path, scope=scope, text=text)
    return merge(JobSpec(folders=(os.path.dirname(path) or ".",)), spec)


def _read_launch_file(path: str, text: str, scope: Scope) -> JobSpec | None:
    if kinds.is_shell_script(path, text):
        from preflight.job.commands.jobscripts import read_shell_script

        return read_shell_script(path, text, scope)
    if path.endswith(".py") or not ("apiVersion" in text or "services" in text):  # spares a config a second parse
        return None
    document = parse_document(text, path)
    if kinds.is_compose(document):
        from preflight.job.commands.manifests.compose import read_compose

        return read_compose(document, scope)
    if kinds.is_kubernetes(document):
        from preflight.job.commands.manifests.kubernetes import read_kubernetes

        return read_kubernetes(document, scope)
    return None
