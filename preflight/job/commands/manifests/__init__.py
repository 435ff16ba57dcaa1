"""Job scripts and manifests: what is asked of a scheduler, and the launch command inside."""

import re

from preflight.inputs.documents import Document
from preflight.job.scope import Scope
from preflight.records.spec import JobSpec

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")

_SHEBANG = r"#![^\n]*\b(ba|da|k|z)?sh\b"
_SCRIPT_LINE = r"^(#SBATCH\b|(\w+=\S* +){0,9}(export|srun|torchrun|deepspeed|accelerate|python[\d.]*) +[^\s=:])"


def is_shell_script(path: str, text: str) -> bool:
    if path.lower().endswith(SHELL_SUFFIXES) or re.match(_SHEBANG, text):
        return True
    return not path.lower().endswith(CONFIG_SUFFIXES) and re.search(_SCRIPT_LINE, text, re.MULTILINE) is not None


def is_manifest(document: Document) -> bool:
    return _is_kubernetes(document) or _is_compose(document)


def read_manifest(document: Document, scope: Scope) -> JobSpec:
    if _is_compose(document):
        from preflight.job.commands.manifests.compose import read_compose

        return read_compose(document, scope)
    from preflight.job.commands.manifests.kubernetes import read_kubernetes

    return read_kubernetes(document, scope)


def _is_kubernetes(document: Document) -> bool:
    return any(isinstance(part, dict) and "apiVersion" in part and "kind" in part for part in document.parts)


def _is_compose(document: Document) -> bool:
    services = document.data.get("services") if isinstance(document.data, dict) else None
    keys = {"image", "build", "extends", "deploy", "shm_size", "mem_limit", "ipc", "command"}
    return isinstance(services, dict) and any(isinstance(one, dict) and keys & one.keys() for one in services.values())
