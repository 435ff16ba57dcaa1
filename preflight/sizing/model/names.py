"""What a model's name tells: an entry of the built-in tables, a relative of one, or at least a size."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from preflight.records.model import ModelSize
from preflight.sizing.model import networks, tables
from preflight.sizing.model.config import overridden, size_config
from preflight.sizing.model.typical import typical_model

MAX_NAME_LENGTH = 256
FROM_NAME = "its name"

# Words that mark a mirror, a tuning or a file of the same architecture.
_SAME_MODEL = (
    r"(?<![a-z0-9])(?:meta|nvidia|ai21|hf|diffusers|instruct|chat|it|pt|base|sft|dpo|rl|think(?:ing)?|reasoning|preview"
    r"|pretrained|unsloth|bnb|[48]bit|awq|gptq|int[48]|(?:nv|mx)?fp[48]|nf4|fp16|bf16|dequantized|linearized|deduped"
    r"|uncased|v\d(?:[._]\d)?|2[3-9][01]\d|0[1-9][0-3]\d|\d+k|safetensors|pth|ckpt|ya?ml)(?![a-z0-9])"
    r"|\.\w*(?:in\d+k|lvd142m|mae|dino)\w*$"  # timm's tag for a set of weights
)
_SIZE = r"(?<![a-z0-9])(?:(\d{1,3})x)?(\d{1,4}(?:[.p]\d{1,2})?)([bm])(?![a-z0-9]|[-_ ]tok)"
_ACTIVE = r"(?<![a-z0-9])a(\d{1,3}(?:\.\d)?)b(?![a-z0-9])"  # `30B-A3B` uses 3B parameters for a token
_STAND_INS = r"random|dummy|debug|testing|(?<![a-z])(?:toy|mock|fake)(?![a-z])|(?:^|/)tiny/"  # they borrow a name
_FILE_OR_VERSION = (
    r"original|main|snapshots|[0-9a-f]{40}|(?:pytorch_|lit_)?model\.\w+|consolidated[\w.]*|config\.json|\.?|\.\."
)
# Who publishes the models of the tables, or whole copies of them. Anyone else may have put anything under such a name.
_PUBLISHERS = (
    "01-ai ai-modelscope ai21labs allenai answerdotai arcee-ai axolotl-ai-co axolotl-quants baidu bigcode bigscience "
    "black-forest-labs bytedance-seed codellama cohereforai coherelabs compvis databricks deepseek-ai distilbert "
    "eleutherai facebook facebookai google google-bert google-t5 huggingfaceh4 huggingfacetb huggyllama "
    "hugging-quants ibm-granite internlm liquidai llava-hf llm-research lmsys madebyollin meta-llama microsoft "
    "minimaxai mistral-community mistralai modelscope moonshotai nousresearch nvidia openai openai-community openbmb "
    "openlm-research qwen redhatai runwayml sentence-transformers stabilityai stable-diffusion-v1-5 swiss-ai thebloke "
    "thudm tiiuae timm tinyllama togethercomputer ultralytics unsloth xiaomimimo zai-org zhipuai"
)


class _Entry(NamedTuple):
    table: str
    key: str


def size_name(path: str, changes: Mapping[str, Any] | None = None) -> ModelSize | None:
    """Size a model by the last part of its id or path. `changes` are laid over a known model's config."""
    path = path.lower()[-MAX_NAME_LENGTH:]
    owner, name = _owner_and_name(path)
    if re.search(_STAND_INS, f"{owner}/{name}"):
        return None
    entry = _listed(name) or _listed(f"{owner}/{name}")  # `DiT-XL/2`
    if entry and (_is_vouched_for(path, owner, name) or not _listed(name)):
        size: ModelSize | None = _size_entry(entry, changes)
    else:
        relative = entry or _relative(name)
        size = _size_entry(relative, changes) if relative else _typical(name)
        size = size and size._replace(source=FROM_NAME, guessed=True)
    return size and size._replace(quant_bits=_quant_bits(name), packed_bits=_packed_bits(name))


def is_known_model(word: str) -> bool:
    """Tell whether a word names a model of the built-in tables. No file of the user's is opened."""
    owner, name = _owner_and_name(word.lower()[-MAX_NAME_LENGTH:])
    return bool(_listed(name) or _listed(f"{owner}/{name}"))


def _owner_and_name(path: str) -> tuple[str, str]:
    """Give the last two parts of a path that name more than a file or a version. The Hub's cache joins them by `--`."""
    parts = [part for part in re.split("/|--", path) if not re.fullmatch(_FILE_OR_VERSION, part)]
    owner, name = ["", "", *parts][-2:]
    return owner, name


def _is_vouched_for(path: str, owner: str, name: str) -> bool:
    """A folder that someone named after a model and its size holds that model; a stranger's repository may not."""
    is_hub_id = path == f"{owner}/{name}"
    return not owner or owner in _PUBLISHERS.split() or (not is_hub_id and bool(_sizes_in(name)))


def _words(name: str) -> str:
    """`Llama-3.1-8B` and `llama3_1_8b` both give ` llama 3 1 8 b `."""
    return f" {' '.join(re.findall('[a-z]+|[0-9]+', name))} "


@cache
def _entries(word: str = "") -> dict[str, _Entry]:
    """A key of a table names one model in several ways. Taking only the keys that hold a word is quicker."""
    keys = (_Entry(table, key) for table in (networks.TABLE, "known") for key in tables.keys(table) if word in key)
    return {_words(name): entry for entry in keys for name in entry.key.split()}


def _listed(name: str) -> _Entry | None:
    """Drop harmless words from the end, one by one: `base` is one in `Qwen3-8B-Base` but not in `t5-base`."""
    while True:
        words = _words(name)
        if entry := _entries(words.split(" ")[1]).get(words):
            return entry
        harmless = list(re.finditer(_SAME_MODEL, name))
        if not harmless:
            return None
        name = name[: harmless[-1].start()] + name[harmless[-1].end() :]


def _size_entry(entry: _Entry, changes: Mapping[str, Any] | None) -> ModelSize | None:
    if entry.table == networks.TABLE:
        return networks.size_network(entry.key)
    return size_config(overridden(tables.entry(entry.table, entry.key)["config"], changes or {}), networks.SOURCE)


def _relative(name: str) -> _Entry | None:
    """Find the model that this one was probably tuned from: `my-llama-3-8b-sft`, or `Qwen3-Reranker-4B`."""
    words, has_size = _words(name), bool(_sizes_in(name))
    found = [known for known in _entries() if known in words and (not has_size or re.search(r"\d [bm] ", known))]
    if not found and has_size:
        stems = {word: _stem_and_size(word) for entry in _entries().values() for word in entry.key.split()}
        size = _stem_and_size(name)[1]
        found = [_words(word) for word, (stem, own) in stems.items() if own == size and stem.strip() and stem in words]
    return _entries()[max(found, key=len)] if found else None


def _stem_and_size(name: str) -> tuple[str, str]:
    """Split `qwen3-30b-a3b` into the words before its size, and `30b-a3b`."""
    size = re.search(f"{_SIZE}(?:[-_]{_ACTIVE})?", name)
    return (_words(name[: size.start()]), size[0]) if size else ("", "")


def _sizes_in(name: str) -> list[tuple[int, float]]:
    """List each size in a name as a number of experts, and the parameters of one."""
    found = re.findall(_SIZE, re.sub(r"(?<![a-z0-9.])(\d)_(\d[bm])", r"\1.\2", name))
    units = {"b": 10**9, "m": 10**6}
    sizes = [(int(experts or 1), float(number.replace("p", ".")) * units[unit]) for experts, number, unit in found]
    return [(experts, each) for experts, each in sizes if experts and each]


def _typical(name: str) -> ModelSize | None:
    sizes = _sizes_in(name)
    if not sizes:
        return None
    experts, each = max(sizes, key=lambda size: size[0] * size[1])
    stated = re.search(_ACTIVE, name)
    active = float(stated[1]) * 10**9 if stated else each * min(experts, 2)  # Mixtral's kind uses two
    return typical_model(round(experts * each), round(active) or None, _family_vocabulary(name))


def _family_vocabulary(name: str) -> int | None:
    """Find the vocabulary of the known model whose name starts most alike, as logits often decide the peak."""
    words = _words(name).split()
    for length in range(min(len(words), 3), 0, -1):
        start = f" {' '.join(words[:length])} "
        entry = next((entry for known, entry in _entries().items() if known.startswith(start)), None)
        size = entry and _size_entry(entry, None)
        if size and size.architecture:
            return size.architecture.logits or None
    return None


def _quant_bits(name: str) -> int | None:
    if re.search("8bit|int8", name):
        return 8
    return 4 if re.search("4bit|int4|awq|gptq|nf4", name) else None


def _packed_bits(name: str) -> int | None:
    found = re.search(r"fp([48])(?![0-9])|w([48])a\d", name)
    return int(found[1] or found[2]) if found else None
