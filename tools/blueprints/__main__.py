"""Derive blueprints: python -m tools.blueprints [FAMILY…]. Without names it derives them all.

Each family is built on the meta device from a config whose numbers are symbols, so that every tensor's shape comes out
as a formula. It is built again with each switch flipped, and as each of its models in `known.json`, to learn when a
tensor is there.
"""

import copy
import dataclasses
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import AutoConfig, PreTrainedConfig

from preflight.sizing.model.config_values import BY_LAYER, DESCRIBING, INDEX
from preflight.sizing.model.expressions import names_in
from tools.blueprints import variants
from tools.blueprints.families import CLASSES, INEXACT
from tools.blueprints.formulas import tidy
from tools.blueprints.learning import Learner
from tools.blueprints.observing import Observation, observe
from tools.blueprints.tracing import build
from tools.writing import read_table, write_table


class Survey:
    """All builds, by the family of each config in them."""

    def __init__(self) -> None:
        self.observations: dict[str, list[Observation]] = defaultdict(list)
        self._tried: set[tuple[str, str, str]] = set()

    def add(self, family: str, published: list[dict[str, Any]]) -> set[str]:
        """Build a family in every way. Return it and its towers, if they could be built."""
        before = {name: len(found) for name, found in self.observations.items()}
        for config in variants.default_configs(family):
            if self._explore(family, config):
                break
        else:
            print(f"{family}: its default config cannot be built")
        for settings in published:
            if not self._explore(family, AutoConfig.for_model(**copy.deepcopy(settings))):
                print(f"{family}: a known model cannot be built")
        return {name for name, found in self.observations.items() if len(found) > before.get(name, 0)}

    def _explore(self, family: str, config: PreTrainedConfig, depth: int = 0) -> bool:
        found = self._build(family, config)
        for prefix, observation in found.items():
            for name, value in variants.changes(observation):
                change = (family_of(observation.config), name, str(value)[:40])
                if change not in self._tried and depth < 2:
                    self._tried.add(change)
                    self._explore(family, variants.changed(config, prefix + name, value), depth + 1)
        return bool(found)

    def _build(self, family: str, config: PreTrainedConfig) -> dict[str, Observation]:
        try:
            built = build(getattr(transformers, CLASSES[family]), config)
        except Exception:  # a model refuses a config in any way it likes
            return {}
        # A family that stands alone is learnt there, with its head.
        found = observe(built, config)
        found = {prefix: one for prefix, one in found.items() if not prefix or family_of(one.config) not in CLASSES}
        for observation in found.values():
            self.observations[family_of(observation.config)].append(observation)
        return found


def family_of(config: PreTrainedConfig) -> str:
    """Name a config's blueprint: by its class where that has no `model_type` of its own."""
    known = transformers.CONFIG_MAPPING
    name = type(config).model_type
    return str(name if name in known and known[name] is type(config) else type(config).__name__)


def blueprint(family: str, observations: list[Observation]) -> dict[str, Any]:
    """Learn a family's formulas, and add the defaults of the keys in them."""
    first, learner = observations[0], Learner(observations)
    config_class = type(first.config)
    formulas = learner.outer() | {"stacks": learner.stacks()}
    names = {name for formula in _formulas(formulas) for name in names_in(formula)} | set(DESCRIBING)
    fallbacks = {key: tidy(formula) for key, formula in variants.fallbacks(config_class).items() if key in names}
    names |= {name for formula in fallbacks.values() for name in names_in(formula)}
    names = {name.removesuffix(BY_LAYER) for name in names} - {INDEX}
    found = {
        "class": CLASSES.get(family),
        "defaults": _defaults(config_class, names, fallbacks),
        "fallbacks": fallbacks,
        "aliases": {alias: key for alias, key in config_class.attribute_map.items() if key in names},
        "children": {key: _child(one, key) for one in observations[::-1] for key in one.children},
        "norm": first.norm,
        "is_inexact": family in INEXACT,
        **formulas,
    }
    found = {key: value for key, value in found.items() if value or key == "defaults"}
    return found if first.sdpa else found | {"sdpa": False}


def _formulas(found: dict[str, Any]) -> Iterator[str | int]:
    for key, value in found.items():
        if key == "stacks":
            yield from (formula for stack in value for formula in _formulas(stack))
        elif key == "linears":
            yield from (formula for _, _, *formulas in value for formula in formulas)
        else:
            yield from value if isinstance(value, list) else [value]


def _defaults(config_class: Any, names: set[str], fallbacks: dict[str, Any]) -> dict[str, Any]:
    config = config_class()
    default = Observation(config, [], [])
    given = {field.name for field in dataclasses.fields(config) if type(field.default) is int}
    aliases = {alias for alias, key in config_class.attribute_map.items() if alias in names}
    values = {name: default.value(name) for name in sorted(names) if name in given or name not in fallbacks}
    if config.is_heterogeneous and "head_dim" in names:
        values["global_head_dim"] = max(layer.head_dim for layer in config.per_layer_config)
    for alias in aliases:  # `hidden_size` is worked out from `n_embd`
        fallbacks[alias] = key = config_class.attribute_map[alias]
        values.setdefault(key, default.value(key))
    layers = vars(config).get("num_hidden_layers")
    values = {name: value for name, value in values.items() if isinstance(value, int | float | str | list | tuple)}
    per_layer = [name for name, value in values.items() if isinstance(value, list) and len(value) == layers]
    return values | {name: _pattern(values[name]) for name in per_layer}


def _pattern(items: list[Any]) -> dict[str, Any]:
    """Find the shortest way to write a list as a few first items, and then some that repeat."""
    splits = [(first, end) for end in range(1, len(items) + 1) for first in range(end)]
    first, end = next(split for split in splits if _repeats(items, *split))
    return {"first": items[:first], "then": items[first:end]}


def _repeats(items: list[Any], first: int, end: int) -> bool:
    return items == (items[:first] + items[first:end] * len(items))[: len(items)]


def _child(observation: Observation, key: str) -> dict[str, Any]:
    """Say which blueprint builds an inner config, and what that is where the outer config leaves it out."""
    inner = observation.value(key)
    usual = Observation(type(observation.config)(), [], []).value(key)
    spec = (observation.config.sub_configs_defaults or {}).get(key)
    stated = None
    if usual is not None:
        plain, written = (json.loads(config.to_json_string(use_diff=False)) for config in (type(usual)(), usual))
        stated = {name: value for name, value in written.items() if plain.get(name) != value and name[0] != "_"}
        if "hidden_size" in stated and written.get("head_dim"):  # left out, it would follow the new width
            stated["head_dim"] = written["head_dim"]
    return {
        "family": family_of(usual or inner),
        "is_fixed": spec is None or spec.config_class is not AutoConfig,
        "has_head": observation.children[key],
        "default": stated,
    }


def _language_model(config: dict[str, Any]) -> dict[str, Any] | None:
    """Give the text config of a multimodal model, with its `model_type`."""
    if "text_config" not in config:
        return None
    usual = f"{config['model_type']}_text"
    return {"model_type": usual, **config["text_config"]}


def main(families: list[str]) -> None:
    """Derive these families, or all, and write the table."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    published = [entry["config"] for entry in read_table("known").values()]
    published += [inner for config in published if (inner := _language_model(config))]
    survey, table = Survey(), read_table("blueprints")
    # Other families may have shown more of a tower than these few do.
    kept = set(table) - set(families) if families else set()
    for family in families or CLASSES:
        try:
            known = [config for config in published if config.get("model_type") == family]
            for name in survey.add(family, known) - kept:
                table[name] = blueprint(name, survey.observations[name])
        except Exception as error:  # its config has no default
            print(f"{family}: {error!r:.200}")
        write_table("blueprints", table)


if __name__ == "__main__":
    main(sys.argv[1:])
