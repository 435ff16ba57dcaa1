"""Telling job scripts and manifests from configs."""

import re

from preflight.inputs.documents import Document

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")

_SHEBANG = r"#![^\n]*\b(ba|da|k|z)?sh\b"
_SCRIPT_LINE = r"^(#SBATCH\b|(\w+=\S* +){0,9}(export|srun|torchrun|deepspeed|accelerate|python[\d.]*) +[^\s=:])"


def is_shell_script(path: str, text: str) -> bool:
    """Say whether a file is a shell script, by its name, its first line or its commands."""
    if path.lower().endswith(SHELL_SUFFIXES) or re.match(_SHEBANG, text):
        return True
    if path.lower().endswith((*CONFIG_SUFFIXES, ".py")):
        return False
    return re.search(_SCRIPT_LINE, text, re.MULTILINE) is not None


def is_kubernetes(document: Document) -> bool:
    """Say whether a document holds a Kubernetes object."""
    return any(isinstance(part, dict) and "apiVersion" in part and "kind" in part for part in document.parts)


def is_compose(document: Document) -> bool:
    """Say whether a document is a Compose file."""
    services = document.data.get("services") if isinstance(document.data, dict) else None
    keys = {"image", "build", "extends", "deploy", "shm_size", "mem_limit", "ipc", "command"}
    return isinstance(services, dict) and any(isinstance(one, dict) and keys & one.keys() for one in services.values())
