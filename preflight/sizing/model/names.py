"""What a model's name tells: an entry in the built-in table, or at least a size."""

import re
from functools import cache
from typing import Any

from preflight.records.model import ModelSize
from preflight.sizing.model.count import describe
from preflight.sizing.model.shape import packaged, shape_of

MAX_NAME_LENGTH = 256
TABLE = "the built-in table"

# Words that mark a mirror, a tuning or a file of the same architecture.
_SAME_MODEL = (
    r"(?<![a-z0-9])(?:meta|hf|instruct|chat|it|pt|base|sft|dpo|thinking|unsloth|bnb|[48]bit|awq|gptq|int[48]|fp16|bf16"
    r"|deduped|uncased|v\d(?:[._]\d)?|2[3-9][01]\d|0[1-9][0-3]\d|\d+k|safetensors|pth|ckpt|ya?ml|\w+_in1k)(?![a-z0-9])"
)
_SIZE = r"(?<![a-z0-9])(?:(\d{1,3})x)?(\d{1,4}(?:[.p]\d{1,2})?)([bm])(?![a-z0-9]|[-_ ]tok)"
_STAND_INS = r"random|dummy|debug"  # test models that borrow a large one's name


def _words(name: str) -> str:
    """`Llama-3.1-8B` and `llama3_1_8b` both give ` llama 3 1 8 b `."""
    return f" {' '.join(re.findall('[a-z]+|[0-9]+', name.lower()))} "


@cache
def _entries() -> dict[str, Any]:
    """A line of the table names one architecture in several ways."""
    return {_words(name): entry for names, entry in packaged("known.json").items() for name in names.split()}


def size_name(path: str) -> ModelSize | None:
    name = _model_name(path)
    bits = 8 if re.search(r"8bit|int8", name) else 4 if re.search(r"4bit|int4|awq|gptq", name) else None
    size = _listed(name) or (None if re.search(_STAND_INS, name) else _guessed(name))
    return size and size._replace(quant_bits=bits)


def _model_name(path: str) -> str:
    """The last part of a path, or the one before where that only names a file or a version."""
    generic = r"original|main|snapshots|[0-9a-f]{40}|(?:pytorch_|lit_)?model\.\w+|consolidated[\w.]*|config\.json|"
    parts = [part for part in path.lower().split("/") if not re.fullmatch(generic, part)]
    return parts[-1].rpartition("--")[2][:MAX_NAME_LENGTH] if parts else ""


def _listed(name: str) -> ModelSize | None:
    """Drops harmless words from the end, one by one: `base` is one in `Qwen3-8B-Base` but not in `t5-base`."""
    while (words := _words(name)) not in _entries():
        harmless = list(re.finditer(_SAME_MODEL, name))
        if not harmless:
            return None
        name = name[: harmless[-1].start()] + name[harmless[-1].end() :]
    return _size_entry(_entries()[words])


def _size_entry(entry: Any) -> ModelSize:
    """A bare count, or a family with dimensions. `tower` counts what a vision tower adds."""
    if isinstance(entry, int):
        return ModelSize(entry, TABLE)
    fields = dict(entry)
    family, head, labels = fields.pop("like"), fields.pop("head", "language"), fields.pop("labels", 0)
    tower = fields.pop("tower", 0)
    total, architecture = describe(shape_of(family, {}, **fields), head, labels)
    return ModelSize(total + tower, TABLE, architecture=architecture, approximate=bool(tower))


def _guessed(name: str) -> ModelSize | None:
    sizes = [
        int(experts or 1) * float(number.replace("p", ".")) * (10**9 if unit == "b" else 10**6)
        for experts, number, unit in re.findall(_SIZE, re.sub(r"(?<![a-z0-9.])(\d)_(\d[bm])", r"\1.\2", name))
    ]
    if not any(sizes):
        return None
    # `my-llama-3-8b-sft` is probably a tuned Llama 3.
    words = _words(name)
    relatives = [known for known in _entries() if known in words and known.endswith((" b ", " m "))]
    relative = _size_entry(_entries()[max(relatives, key=len)]) if relatives else None
    return (relative or ModelSize(round(max(sizes)), ""))._replace(source="its name", guessed=True)


def is_known_model(word: str) -> bool:
    """Tell whether a word names a model of the built-in tables. No file of the user's is opened."""
    return _listed(_model_name(word)) is not None
