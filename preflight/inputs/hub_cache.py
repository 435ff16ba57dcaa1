"""The local cache of the Hugging Face Hub, and the ids of its models."""

import os
import re
from contextlib import suppress

from preflight.inputs.files import open_regular

_ID = r"\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?"


def is_id(text: str) -> bool:
    """Say whether the text has the form of a Hub id."""
    return re.fullmatch(_ID, text, re.ASCII) is not None


def _expanded(path: str) -> str:
    return os.path.expandvars(os.path.expanduser(path))


def home(env: dict[str, str]) -> str:
    """Return the folder in which Hugging Face's libraries keep their files."""
    return _expanded(env.get("HF_HOME") or os.path.join(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface"))


def first_line(path: str) -> str:
    """Return a small file's first line, or nothing if it cannot be read."""
    with suppress(OSError, ValueError), open_regular(path) as file:
        return file.readline(4096).decode("ascii").strip()
    return ""


def cache_folders(env: dict[str, str]) -> list[str]:
    """List where a model may be cached. Downloads go to the first."""
    variables = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")
    named = [_expanded(env[name]) for name in variables if env.get(name)]
    return [*named, os.path.join(home(env), "hub")]


def cached_folder(model_id: str, env: dict[str, str]) -> str | None:
    """Find the snapshot of the main branch, or else the newest one."""
    for cache in cache_folders(env):
        repository = os.path.join(cache, "models--" + model_id.replace("/", "--"))
        snapshots = os.path.join(repository, "snapshots")
        with suppress(OSError, ValueError):
            commits, main = os.listdir(snapshots), first_line(os.path.join(repository, "refs", "main"))
            folders = [os.path.join(snapshots, commit) for commit in ([main] if main in commits else commits)]
            return max(folders, key=os.path.getmtime)
    return None
