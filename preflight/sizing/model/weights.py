"""Which files hold a model's weights, and how many of their numbers are parameters."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from preflight.inputs.files import decode, open_regular, reason
from preflight.records.model import WeightsFile
from preflight.records.units import DTYPE_BYTES, size_text
from preflight.sizing.model.errors import Unsized
from preflight.sizing.model.headers import MAX_JSON_BYTES, read_contents
from preflight.sizing.model.tensors import Tensor, is_count

HEADER_SHARE = 1.05  # the most that files are taken to exceed their tensors by
SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pth.tar")

_STANDARD = (  # in the order that transformers and diffusers try them
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
_SHARD_NUMBER = r"\d+(?=-of-\d+\.)|(?<=^consolidated\.)\d+"
_NOT_WEIGHTS = r"optim|scheduler|rng_state|training_args|scaler|tokenizer|adapter_model"
_MODEL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "network", "params", "ema")
_NOT_PARAMETERS = (
    r"(?i)^(?:\w*optim\w*|opt|\w*scheduler\w*|\w*scaler|callbacks|loops|\w*rng\w*)\."
    r"|\.(?:exp_avg\w*|momentum_buffer|running_mean|running_var|inv_freq|attn\.bias|masked_bias)$"
)
_AVERAGED = r"(?i)(?:^|[._])ema[._]"


def read_json(path: str) -> dict[str, Any]:
    """Read a config or an index."""
    try:
        with open_regular(path) as file:
            if (size := os.fstat(file.fileno()).st_size) > MAX_JSON_BYTES:
                raise Unsized(f"{path} is larger than {size_text(MAX_JSON_BYTES)}")
            return parse_json(file.read(size), path)
    except OSError as error:
        raise Unsized(f"{path} cannot be read: {reason(error)}", "make it readable, or set model.params") from None


def parse_json(data: bytes, path: str) -> dict[str, Any]:
    """Parse a JSON object. `path` names it in errors."""
    try:
        parsed = json.loads(decode(data))
    except (ValueError, RecursionError) as error:
        place = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise Unsized(f"{path} is not valid JSON{place}") from None
    if not isinstance(parsed, dict):
        raise Unsized(f"{path} holds no JSON object")
    return parsed


def size_folder(folder: str, names: Collection[str], counts: bool = True) -> WeightsFile | None:
    """Size a folder's weights, if it has any. Unless it `counts` parameters, it reads one shard's header only."""
    for name in _STANDARD:
        for found in (name, f"{name}.index.json"):
            if found in names:
                return size_file(os.path.join(folder, found), counts)
    sets: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.lower().endswith(SUFFIXES) and not re.search(_NOT_WEIGHTS, name):
            sets.setdefault(re.sub(_SHARD_NUMBER, "#", name), []).append(os.path.join(folder, name))
    # Files that are not shards of each other are the same model at different times.
    return _size_shards(_all_shards(max(sets.values(), key=_bytes_on_disk))) if sets else None


def _all_shards(paths: list[str]) -> list[str]:
    """`model-00001-of-00004.safetensors` says how many there must be."""
    total = re.search(r"\d-of-(\d{1,9})\.", os.path.basename(paths[0]))
    if total and len(paths) < int(total[1]):
        raise Unsized(f"{os.path.dirname(paths[0])} holds {len(paths)} of {int(total[1])} shards")
    return paths


def _bytes_on_disk(paths: list[str]) -> int:
    return sum(os.path.getsize(path) for path in paths if os.path.isfile(path))


def size_file(path: str, counts: bool = True) -> WeightsFile:
    """Size a weights file, or the index of a set of shards."""
    if not path.endswith(".index.json"):
        return _size_shards([path])
    index = read_json(path)
    shards, summary = index.get("weight_map"), index.get("metadata")
    if not isinstance(shards, dict) or not shards or not all(isinstance(name, str) for name in shards.values()):
        raise Unsized(f"{path} lists no shards")
    paths = [os.path.join(os.path.dirname(path), name) for name in sorted(set(shards.values()))]
    total = summary.get("total_size") if isinstance(summary, dict) else None
    if not counts and is_count(total):
        sizes = [_bytes_on_disk([shard]) for shard in paths]
        if all(sizes) and total <= sum(sizes) <= total * HEADER_SHARE:  # otherwise the headers tell what is wrong
            return _size_shards(paths[:1])._replace(
                total_bytes=total, largest_shard_bytes=min(max(sizes), total), parameters=None
            )
    return _size_shards(paths)


def _size_shards(paths: Sequence[str]) -> WeightsFile:
    sizes: list[int] = []
    by_dtype: Counter[str | None] = Counter()
    unsafe: tuple[str, ...] = ()
    for path in paths:
        contents = read_contents(path)
        sizes.append(contents.total_bytes)
        unsafe = unsafe or contents.unsafe_globals
        for tensor in _parameters(contents.tensors):
            by_dtype[tensor.dtype] += tensor.values
    if not any(sizes) and not unsafe:
        raise Unsized(f"{paths[0]} holds no tensors", "check the path, or set model.params")
    dtype = max(by_dtype, key=lambda name: by_dtype[name] * DTYPE_BYTES[name or "uint8"], default=None)
    return WeightsFile(contents.format, sum(sizes), max(sizes), by_dtype.total() or None, dtype, unsafe)


def _parameters(tensors: list[Tensor]) -> list[Tensor]:
    """A training checkpoint also holds optimizer state, buffers and often an averaged copy of the model."""
    other, averaged = re.compile(_NOT_PARAMETERS), re.compile(_AVERAGED)
    tensors = [tensor for tensor in tensors if tensor.dtype not in ("int64", "bool") and not other.search(tensor.name)]
    tensors = [tensor for tensor in tensors if not averaged.search(tensor.name)] or tensors
    groups = {tensor.name.partition(".")[0] for tensor in tensors}
    copies = [key for key in _MODEL_KEYS if key in groups][1:]  # `model` and `state_dict` are one model twice
    return [tensor for tensor in tensors if tensor.name.partition(".")[0] not in copies]
