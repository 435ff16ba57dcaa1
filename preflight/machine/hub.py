"""What a job would find of the Hugging Face Hub on this machine. No token is ever kept."""

import os

from preflight.inputs.files import locate
from preflight.inputs.hub_cache import cache_folders, cached_folder, home
from preflight.machine.software.files import entries
from preflight.machine.target import Target
from preflight.needs import hub_ids
from preflight.records.software import Hub

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", "model_index.json")


def probe_hub(target: Target) -> Hub | None:
    """Look for a token, and for each model that the job names by its id."""
    if target.sysroot:
        return None
    environ, folders = target.job_environ, target.spec.folders
    if "$" in cache_folders(environ)[0]:  # only the run knows where it is
        return None
    ids = hub_ids(target.spec.value).values()
    present = [one for one in ids if locate(one, folders) or _has_weights(cached_folder(one, environ))]
    token_file = os.path.expanduser(environ.get("HF_TOKEN_PATH") or os.path.join(home(environ), "token"))
    offline = environ.get("HF_HUB_OFFLINE") or environ.get("TRANSFORMERS_OFFLINE") or ""
    return Hub(
        cache=cache_folders(environ)[0],
        has_token=any(environ.get(name) for name in _TOKEN_VARIABLES) or os.path.isfile(token_file),
        is_offline=offline.upper() in ("1", "ON", "YES", "TRUE"),
        present=tuple(dict.fromkeys(present)),
        absent=tuple(dict.fromkeys(one for one in ids if one not in present)),
    )


def _has_weights(snapshot: str | None) -> bool:
    """Loading a tokenizer or a config leaves a snapshot without them."""
    return snapshot is not None and any(name.endswith(_WEIGHTS) for name in entries(snapshot))
