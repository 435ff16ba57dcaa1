"""Fetches only the headers of a model's weights from the Hub, into a cache that ends with the run.

A blank file bears the name of the true one's hash, so it must never be written into the user's cache.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from typing import Any, Callable

from ...channel import in_folder
from .. import stand_ins
from .safetensors_files import LENGTH_BYTES

WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".distcp")

_POINTER = b"version https://git-lfs"  # how a file begins that git has left in place of a large one


def _private_cache() -> str:
    return in_folder("hub")


def without_downloads(real: Callable[..., Any]) -> Any:
    """Wrap a function that finds a model's files: in the user's cache if they are there, and else in ours."""

    @functools.wraps(real)
    def find(*args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("download_kwargs") or kwargs
        if not _is_offline(options):
            with contextlib.suppress(OSError):
                found = real(*args, **_with_options(kwargs, local_files_only=True, force_download=False))
                if _has_its_weights(found):
                    return found
            kwargs = _with_options(kwargs, cache_dir=_private_cache())
        return real(*args, **kwargs)

    return find


def _with_options(kwargs: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """transformers 5 passes these in a dictionary of their own. Not every function takes `force_download`."""
    options = kwargs.get("download_kwargs") or kwargs
    if "force_download" not in options:
        changes.pop("force_download", None)
    if options is kwargs:
        return {**kwargs, **changes}
    return {**kwargs, "download_kwargs": {**options, **changes}}


def _has_its_weights(found: Any) -> bool:
    """The snapshot of a pipeline is returned whatever it holds."""
    if not (isinstance(found, (str, os.PathLike)) and os.path.isdir(found)):
        return True
    models = [names for folder, _, names in os.walk(str(found)) if "config.json" in names and folder != str(found)]
    return bool(models) and all(any(name.endswith(WEIGHT_ENDINGS) for name in names) for names in models)


def _is_offline(options: Any) -> bool:
    constants = sys.modules["huggingface_hub.constants"]
    return bool(options.get("local_files_only") or constants.HF_HUB_OFFLINE)


def offline_snapshot(model: str, options: Any) -> str | None:
    """Return the folder of a Hub id's cached config, if the Hub may not be asked for more."""
    if not _is_offline(options):
        return None
    name = os.path.join(options.get("subfolder") or "", "config.json")
    look_up = sys.modules["huggingface_hub"].try_to_load_from_cache
    path = look_up(model, name, cache_dir=options.get("cache_dir"), revision=options.get("revision"))
    return path[: -len(name)] if isinstance(path, str) else None


def is_placeholder(path: str) -> bool:
    """Whether this file only points to weights."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(_POINTER)) == _POINTER
    return False


def short_name(path: str) -> str:
    """Return the Hub id of a path in a cache, and any other as it is."""
    cached = re.search(r"/models--([^/]+)/", path)
    return cached[1].replace("--", "/") if cached else path


def patch_downloads(module: Any) -> None:
    """Make blank the weights that huggingface_hub downloads into our cache."""
    real = getattr(module, "_download_to_tmp_and_move", None)  # since 0.23

    def download(**kwargs: Any) -> Any:
        path = str(kwargs["destination_path"])
        if not (path.startswith(_private_cache()) and kwargs["filename"].endswith(WEIGHT_ENDINGS)):
            return real(**kwargs)  # type: ignore[misc]
        stand_ins.note(f"the weights of {short_name(path)}")
        if os.path.exists(path):
            return None
        has_header = kwargs["filename"].endswith(".safetensors")
        start = _header(kwargs["url_to_download"], kwargs["headers"]) if has_header else _POINTER
        with open(f"{path}.incomplete", "wb") as file:
            file.write(start)
            file.truncate(kwargs["expected_size"] if has_header else None)
        return os.rename(f"{path}.incomplete", path)

    if real:
        module._download_to_tmp_and_move = download


def _header(url: str, headers: dict[str, str]) -> bytes:
    utils = sys.modules["huggingface_hub.utils"]

    def first_bytes(count: int) -> bytes:
        response = utils.get_session().get(url, headers={**headers, "Range": f"bytes=0-{count - 1}"}, timeout=60)
        utils.hf_raise_for_status(response)
        return bytes(response.content[:count])

    return first_bytes(LENGTH_BYTES + int.from_bytes(first_bytes(LENGTH_BYTES), "little"))
