"""Reading a config or flags by the conventional names. All that is read here is a guess."""

import re
from collections.abc import Container
from typing import Any, NamedTuple

from preflight.inputs import scalars
from preflight.job.dialects.conventions import CONVENTIONS, OPTIMIZER_NAMES, PART_NAMES
from preflight.job.dialects.toolkit import dimensions, optimizers, unmodelled, words
from preflight.job.dialects.toolkit.reader import ConfigReader, is_auto
from preflight.job.dialects.toolkit.tree import Tree

MOST_CANDIDATES = 20  # keys that are tried for one convention
UNWRITTEN = 2  # the precedence of a default
LAYER_WEIGHTS = 12  # × width², in a transformer layer of the usual proportions

# A key, or a section above it, with one of these words is about something other than the training step.
_DECOYS = (
    "val vals valid validation validate dev eval evals evaluation evaluate evaluator test tests testing predict "
    "prediction infer inference generate generation sample sampling decode decoding rollout vllm serve serving export "
    "metric metrics log logger loggers logging wandb mlflow tensorboard callback callbacks profiler hydra sweep "
    "teacher ref reference reward critic ema scheduler preprocess preprocessing vis visualization"
)
_BY_KEY = {one.key: [row for row in CONVENTIONS if row.key == one.key] for one in CONVENTIONS}
_WRAPPERS = frozenset(("params", "args", "kwargs", "config", "cfg", "value"))
_SPELT_AS_OURS = (
    *("train.batch_size", "train.grad_accum", "train.seq_len", "train.activation_checkpointing"),
    *("train.eval_batch_size", "train.save_every", "train.keep_checkpoints"),
    *("loader.num_workers", "loader.pin_memory", "loader.prefetch_factor", "launch.master_port"),
)


class _Place(NamedTuple):
    name: str
    sections: tuple[str, ...]
    precedence: int


Places = dict[str, list[_Place]]


def guess(reader: ConfigReader, keys: Container[str] | None = None) -> None:
    """Fill in the job keys that are still open: all of them, or only `keys`."""
    places = _places(reader.tree)

    def is_open(key: str) -> bool:
        return key not in reader.settings and key not in reader.unread and (keys is None or key in keys)

    for key in filter(is_open, _BY_KEY):
        _follow(reader, key, places)
    if is_open("optimizer.name"):
        names = [name for name in _matches(places, OPTIMIZER_NAMES) if _is_class_name(reader.tree.get(name))]
        if names:
            optimizers.read_optimizer(reader, names[0], origin="guessed")
    if is_open("train.strategy") and (section := _fsdp_section(reader)):
        reader.state("train.strategy", "fsdp", section, "guessed")
    if is_open("model.params") and is_open("model.path"):
        _guess_model(reader, places)
    if is_open("model.input_shape") and reader.value("model.path"):
        _guess_input(reader, places)
    if reader.value("loader.sample_shape"):
        reader.assume("loader.dtype", "float32", "images are usually batched as float32", "default")


def _fsdp_section(reader: ConfigReader) -> str | None:
    trial = reader.trial()
    if any(trial.switch(name) is False for name in ("fsdp.enabled", "fsdp.enable", "use_fsdp", "enable_fsdp")):
        return None
    return next(filter(reader.tree.is_section, ("fsdp", "fsdp_config")), None)


def _guess_model(reader: ConfigReader, places: Places) -> None:
    """Size a model that no key names: by its backbone, or by a transformer's dimensions."""
    for name in _matches(places, PART_NAMES):
        if backbone := words.known_model(reader.tree.get(name)):
            reader.state("model.path", backbone, name, "guessed")
            reader.unmodelled.append(unmodelled.AROUND_BACKBONE)
            return
    if not reader.value("model.checkpoint"):
        _count_transformer(reader, places)


def _count_transformer(reader: ConfigReader, places: Places) -> None:
    """Where one section gives layers, width and heads. Any other section may be only a part of the model."""
    trial = reader.trial()
    kinds = (dimensions.LAYERS, dimensions.WIDTH, dimensions.HEADS)
    names = [next(iter(_matches(places, kind)), "") for kind in kinds]
    layers, width, heads = map(trial.count, names)
    sections = {name.rpartition(".")[0] for name in names}
    if not (layers and width and heads and len(sections) == 1):
        return
    if _matches(places, f"{dimensions.VOCABULARY} block_size n_positions max_position_embeddings"):
        dimensions.read_dimensions(reader.section(sections.pop()).quietly(), origin="guessed")
    else:  # nothing shows that it is a language model, so only its weights are counted
        reader.state("model.params", min(LAYER_WEIGHTS * layers * width**2, scalars.LARGEST), names[0], "guessed")


def _guess_input(reader: ConfigReader, places: Places) -> None:
    if shape := reader.settings.get("loader.sample_shape"):
        reader.settings["model.input_shape"] = shape
    elif names := _matches(places, "input_size"):  # elsewhere it is the width of a layer
        words.read_images(reader.quietly(), names[0], origin="guessed")


def _is_class_name(written: Any) -> bool:
    is_name = isinstance(written, str) and re.fullmatch(r"[A-Za-z][\w.-]*", written) and not is_auto(written)
    return bool(is_name) and not re.search(r"\.(ya?ml|json|pth?)$|^(default|none)$", written.lower())


def _follow(reader: ConfigReader, key: str, places: Places) -> None:
    """Try the names of all the key's conventions: in the layer that wins first, and there in the table's order."""
    candidates = [(name, convention) for convention in _BY_KEY[key] for name in _matches(places, convention.names)]
    if key == "model.path":
        candidates = [candidate for candidate in candidates if "tokenizer" not in candidate[0]]
    for name, convention in sorted(candidates, key=lambda candidate: _precedence(reader.tree, candidate[0])):
        attempt = reader if convention.is_telling else reader.quietly()
        attempt.read(key, name, convert=convention.convert, origin="guessed")
        if key in reader.settings:
            _spell(reader, key, name)
        if key in reader.settings or key in reader.unread:
            return


def _precedence(tree: Tree, name: str) -> int:
    entry = tree.entry(name)
    if entry is None or not tree.has(name):
        return UNWRITTEN
    return entry.precedence


def _spell(reader: ConfigReader, key: str, name: str) -> None:
    """Only values that the user's script is sure to understand are spelt; other fixes are given in words."""
    written = reader.tree.get(name)
    if key in _SPELT_AS_OURS:
        reader.spell_as(key, name)
    elif key == "launch.nproc":
        words.spell_devices(reader, name)
    elif key == "dataset.cache":
        off = False if written is True or words.bare(written) == "true" else "none"
        reader.spell(key, lambda value, _: {name: off} if value == "none" else {})
    elif key == "train.global_batch_size" and "train.batch_size" not in reader.settings:
        reader.spell("train.batch_size", lambda size, job: {name: size * job.train.grad_accum * job.world_size})


def _places(tree: Tree) -> Places:
    """Every key that is no decoy, by its last name without underscores: `batchSize` is `batch_size`."""
    places: Places = {}
    for name in tree.names():
        parts = [part for part in name.split(".") if part not in _WRAPPERS] or [name]
        entry = tree.entry(name)
        if not entry or any(map(_is_decoy, parts[:-1])):
            continue
        if parts[-1] == "train" and len(parts) > 1 and not isinstance(entry.value, bool):  # batch_size: {train: 32}
            parts[-2:] = "train", parts[-2]
        place = _Place(name, tuple(parts[:-1]), _precedence(tree, name))
        places.setdefault(parts[-1].replace("_", ""), []).append(place)
    return places


def _is_decoy(section: str) -> bool:
    parts = re.split(r"[_/ ]", re.sub(r"(data(set|loader)?|loader|set)s?$", "", section))
    return "train" not in parts and any(f" {part} " in f" {_DECOYS} " for part in parts)


def _matches(places: Places, names: str) -> list[str]:
    """The command's before the file's; then by name; then one in a `train` section; then the shallowest."""
    ranked: list[tuple[int, int, bool, int, int, str]] = []
    for rank, name in enumerate(names.split()):
        section, dot, last = name.rpartition(".")
        for place in places.get(last.replace("_", ""), ()):
            is_inside = any(section in part for part in place.sections) if section else not place.sections
            if is_inside or not dot:
                is_train = any("train" in part for part in place.sections)
                ranked.append((place.precedence, rank, not is_train, len(place.sections), len(ranked), place.name))
    return [name for *_, name in sorted(ranked)[:MOST_CANDIDATES]]
