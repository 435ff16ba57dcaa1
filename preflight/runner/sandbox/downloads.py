"""Keeping finished downloads, which would be slow to fetch again and are the same for every run."""

import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from preflight.records.units import MiB
from preflight.runner.sandbox.areas import is_inside, is_placeholder

_TEMPORARY = re.compile(r"\.(incomplete|partial|part|te?mp|download)$|/tmp\w{8}$|/\._____temp/")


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


def keep(mirror: str, cache: str, received: Collection[str]) -> int:
    """Move downloads from a cache's mirror into the cache, and return their size. Nothing is replaced.

    `received` holds the size and checksum of each whole response that came from outside the run.
    """
    kept = 0
    sizes = {int(record.split()[0]) for record in received}
    entries = dict(_new_entries(mirror, cache))
    for path, target in entries.items():
        with suppress(OSError):
            size = os.lstat(path).st_size
            if size in sizes and not os.path.islink(path) and f"{size} {_checksum(path)}" in received:
                _move(path, target)
                kept += size
    # The Hub's refs name snapshots, which link to blobs. One that leads nowhere would break the cache.
    for path, target in entries.items():
        with suppress(OSError):
            if "/snapshots/" in target and os.path.islink(path):
                _keep_link(path, target, cache)
    for path, target in entries.items():
        with suppress(OSError, ValueError):
            if "/refs/" in target and _names_a_snapshot(path, target.partition("/refs/")[0]):
                _move(path, target)
    return kept


def _new_entries(mirror: str, cache: str) -> Iterator[tuple[str, str]]:
    if os.path.realpath(mirror) != mirror:  # the script has linked the cache to somewhere else
        return
    for folder, _, names in os.walk(mirror):
        for name in names:
            path = os.path.join(folder, name)
            target = os.path.join(cache, os.path.relpath(path, mirror))
            if not (_TEMPORARY.search(target) or is_placeholder(path) or os.path.lexists(target)):
                yield path, target


def _checksum(path: str) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(MiB):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _keep_link(path: str, target: str, cache: str) -> None:
    blob = os.path.normpath(os.path.join(os.path.dirname(target), os.readlink(path)))
    if is_inside(blob, cache) and "/blobs/" in blob and os.path.exists(blob):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.symlink(os.readlink(path), target)


def _names_a_snapshot(path: str, repository: str) -> bool:
    with open(path, encoding="ascii") as file:
        return file.read(100) in os.listdir(os.path.join(repository, "snapshots"))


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
