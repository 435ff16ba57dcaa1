"""Job scripts and manifests: what is asked of a scheduler, and the launch command inside."""

from preflight.inputs.documents import Document
from preflight.records.reading import Reading


def is_shell_script(path: str, text: str) -> bool:
    return False


def read_shell_script(path: str, text: str) -> Reading:
    raise NotImplementedError


def is_manifest(document: Document) -> bool:
    return False


def read_manifest(document: Document) -> Reading:
    raise NotImplementedError
