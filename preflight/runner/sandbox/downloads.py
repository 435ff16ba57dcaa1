"""Keeping finished downloads, which would be slow to fetch again and are the same for every run."""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from preflight.runner.sandbox.areas import is_placeholder

_UNFINISHED = re.compile(r"\.(incomplete|partial|part|te?mp|lock|download)$|^tmp\w{8}$")
# Locks, and what is unpacked file by file. Any other dataset cache is built by the script, and lies outside our list.
_WORK_FOLDERS = (".locks", "extracted", "._____temp", ".lock")


def cache_folders(env: Mapping[str, str]) -> list[str]:
    """List the folders into which the usual libraries download, given the job's variables."""

    def first(*names: str, otherwise: str) -> str:
        return os.path.expanduser(next(filter(None, map(env.get, names)), otherwise))

    home = first("HOME", otherwise="~")
    cache = first("XDG_CACHE_HOME", otherwise=f"{home}/.cache")
    hf_home = first("HF_HOME", otherwise=f"{cache}/huggingface")
    hf_datasets = first("HF_DATASETS_CACHE", otherwise=f"{hf_home}/datasets")
    folders = [
        first("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", otherwise=f"{hf_home}/hub"),
        first("TRANSFORMERS_CACHE", otherwise=f"{hf_home}/hub"),
        first("HF_DATASETS_DOWNLOADED_DATASETS_PATH", otherwise=f"{hf_datasets}/downloads"),
        first("TORCH_HOME", otherwise=f"{cache}/torch") + "/hub/checkpoints",
        first("MODELSCOPE_CACHE", otherwise=f"{home}/.cache/modelscope/hub") + "/models",
        f"{home}/.cache/clip",
        f"{cache}/whisper",
    ]
    return list(dict.fromkeys(map(os.path.realpath, folders)))


def keep(mirror: str, cache: str, unfinished: Collection[str]) -> int:
    """Move new, finished files from a cache's mirror into the cache, and return their size. Nothing is replaced."""
    kept = 0
    files = [path for path in _finished(mirror) if path not in unfinished]
    links = [path for path in files if os.path.islink(path)]
    for path in set(files).difference(links):
        target = os.path.join(cache, os.path.relpath(path, mirror))
        with suppress(OSError):
            if not os.path.lexists(target):
                size = os.path.getsize(path)
                _move(path, target)
                kept += size
    # The Hub's snapshots link to blobs, which may be links themselves. One that leads nowhere would break the cache.
    for path in sorted(links, key=lambda link: "/snapshots/" in link):
        target = os.path.join(cache, os.path.relpath(path, mirror))
        with suppress(OSError):
            if os.path.exists(os.path.normpath(os.path.join(os.path.dirname(target), os.readlink(path)))):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                os.symlink(os.readlink(path), target)
                os.unlink(path)
    return kept


def _finished(mirror: str) -> Iterator[str]:
    if os.path.realpath(mirror) != mirror:  # the script has linked the cache to somewhere else
        return
    for folder, folders, names in os.walk(mirror):
        folders[:] = [name for name in folders if name not in _WORK_FOLDERS]
        for name in names:
            path = os.path.join(folder, name)
            if not _UNFINISHED.search(name) and not is_placeholder(path):
                yield path


def _move(path: str, target: str) -> None:
    """Between disks, a file is copied under another name, so that the cache never holds a part of it."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    draft = f"{target}.{os.getpid()}.incomplete"
    try:
        shutil.move(path, draft)
        os.rename(draft, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
