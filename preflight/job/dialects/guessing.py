"""Reading a config or flags by the conventional names. All that is read here is a guess."""

import re
from collections.abc import Container
from typing import Any, NamedTuple

from preflight.inputs import scalars
from preflight.job.dialects.conventions import CONVENTIONS, DIMENSION_NAMES, OPTIMIZER_NAMES, Convention
from preflight.job.dialects.toolkit import words
from preflight.job.dialects.toolkit.draft import Draft, is_auto
from preflight.job.dialects.toolkit.tree import COMMAND, Tree

MOST_CANDIDATES = 20  # keys that are tried for one convention
LAYER_WEIGHTS = 12  # × width², in a transformer layer of the usual proportions

# A key, or a section above it, with one of these words is about something other than the training step.
_DECOYS = (
    "val vals valid validation validate dev eval evals evaluation evaluate evaluator test tests testing predict "
    "prediction infer inference generate generation sampling decode decoding rollout vllm serve serving export "
    "metric metrics log logger loggers logging wandb mlflow tensorboard callback callbacks profiler hydra sweep "
    "teacher ref reference reward critic ema scheduler preprocess preprocessing vis visualization"
)
_WRAPPERS = frozenset(("params", "args", "kwargs", "config", "cfg", "value"))
_SPELT_AS_OURS = (
    *("train.batch_size", "train.grad_accum", "train.seq_len", "train.activation_checkpointing"),
    *("loader.num_workers", "loader.pin_memory", "loader.prefetch_factor", "launch.master_port"),
)


class _Place(NamedTuple):
    name: str
    sections: tuple[str, ...]
    is_override: bool


def guess(draft: Draft, keys: Container[str] | None = None) -> None:
    """Fills in the keys that the draft lacks: all of them, or only `keys`."""
    places = _places(draft.tree)

    def is_open(key: str) -> bool:
        return key not in draft.settings and key not in draft.unread and (keys is None or key in keys)

    for convention in CONVENTIONS:
        if is_open(convention.key):
            _follow(draft, convention, _matches(places, convention.names))
    optimizers = [name for name in _matches(places, OPTIMIZER_NAMES) if _is_class_name(draft.tree.get(name))]
    if optimizers and is_open("optimizer.name"):
        words.read_optimizer(draft, optimizers[0], "guessed")
    if is_open("train.strategy") and (section := _fsdp_section(draft)):
        draft.state("train.strategy", "fsdp", section, "guessed")
    if is_open("model.params") and not draft.value("model.path") and not draft.value("model.checkpoint"):
        _count_transformer(draft, places)
    if draft.value("loader.sample_shape"):
        draft.assume("loader.dtype", "float32", "images are usually batched as float32", "default")


def _fsdp_section(draft: Draft) -> str | None:
    quiet = Draft(draft.tree, draft.framework)
    sections = filter(draft.tree.is_section, ("fsdp", "fsdp_config"))
    is_off = any(quiet.switch(name) is False for name in ("fsdp.enabled", "fsdp.enable", "use_fsdp", "enable_fsdp"))
    return None if is_off else next(sections, None)


def _count_transformer(draft: Draft, places: dict[str, list[_Place]]) -> None:
    """Where one section gives layers, width and heads. Any other section may be only a part of the model."""
    quiet = Draft(draft.tree, draft.framework)
    names = [next(iter(_matches(places, names)), "") for names in DIMENSION_NAMES]
    layers, width, heads, vocabulary = (max(quiet.number(name) or 0, 0) for name in names)
    if layers and width and heads and len({name.rpartition(".")[0] for name in names[:3]}) == 1:
        count = min(LAYER_WEIGHTS * layers * width**2 + vocabulary * width, scalars.LARGEST)
        draft.state("model.params", count, names[0], "guessed")


def _is_class_name(written: Any) -> bool:
    is_name = isinstance(written, str) and re.fullmatch(r"[A-Za-z][\w.-]*", written) and not is_auto(written)
    return bool(is_name) and not re.search(r"\.(ya?ml|json|pth?)$|^(default|none)$", written.lower())


def _follow(draft: Draft, convention: Convention, names: list[str]) -> None:
    key = convention.key
    for name in names:
        attempt = draft if convention.is_telling else Draft(draft.tree, draft.framework, draft.settings)
        attempt.read(key, name, convert=convention.convert, origin="guessed")
        if key in draft.settings:
            _spell(draft, key, name)
        if key in draft.settings or key in draft.unread:
            return


def _spell(draft: Draft, key: str, name: str) -> None:
    """Only values that the user's script is sure to understand are spelt; other fixes are given in words."""
    written = draft.tree.get(name)
    if key in _SPELT_AS_OURS:
        draft.spell_as(key, name)
    elif key == "launch.nproc":
        words.spell_devices(draft, name)
    elif key == "dataset.cache":
        off = False if written is True or words.bare(written) == "true" else "none"
        draft.spell(key, lambda value, _: {name: off} if value == "none" else {})
    elif key == "train.global_batch_size" and "train.batch_size" not in draft.settings:
        draft.spell("train.batch_size", lambda size, job: {name: size * job.train.grad_accum * job.world_size})


def _places(tree: Tree) -> dict[str, list[_Place]]:
    """Every key that is no decoy, by its last name without underscores: `batchSize` is `batch_size`."""
    places: dict[str, list[_Place]] = {}
    for name in tree.names():
        parts = [part for part in name.split(".") if part not in _WRAPPERS] or [name]
        entry = tree.entry(name)
        if not entry or any(map(_is_decoy, parts[:-1])):
            continue
        if parts[-1] == "train" and len(parts) > 1 and not isinstance(entry.value, bool):  # batch_size: {train: 32}
            parts[-2:] = "train", parts[-2]
        places.setdefault(parts[-1].replace("_", ""), []).append(_Place(name, tuple(parts[:-1]), entry.file == COMMAND))
    return places


def _is_decoy(section: str) -> bool:
    parts = re.split(r"[_/ ]", re.sub(r"(data(set|loader)?|loader|set)s?$", "", section))
    return "train" not in parts and any(f" {part} " in f" {_DECOYS} " for part in parts)


def _matches(places: dict[str, list[_Place]], names: str) -> list[str]:
    """The command's before the file's; then by name; then one in a `train` section; then the shallowest."""
    ranked: list[tuple[bool, int, bool, int, int, str]] = []
    for rank, name in enumerate(names.split()):
        section, dot, last = name.rpartition(".")
        for place in places.get(last.replace("_", ""), ()):
            is_inside = any(section in part for part in place.sections) if section else not place.sections
            if is_inside or not dot:
                is_train = any("train" in part for part in place.sections)
                ranked.append((not place.is_override, rank, not is_train, len(place.sections), len(ranked), place.name))
    return [name for *_, name in sorted(ranked)[:MOST_CANDIDATES]]
