"""Count every causal and vision-language model of transformers, and compare with the model on the meta device.

    python -m benchmarks.model_families

Each family is tried with its default config, and with other sizes, from which no blueprint was derived.
It needs timm for the few towers that come from there.
"""

import copy
import json
import warnings
from collections import Counter

import torch
import transformers

from preflight.sizing.model.config import size_config
from preflight.sizing.model.errors import Unsized
from tools.blueprints.families import CAUSAL, VISION_LANGUAGE
from tools.blueprints.tracing import sub_configs
from tools.blueprints.variants import default_configs

GROWN = ("vocab_size", "intermediate_size", "moe_intermediate_size", "ffn_dim", "decoder_ffn_dim", "num_experts")


def grown(config):
    config = copy.deepcopy(config)
    for _, part in sub_configs(config):
        values = vars(part)
        values.update({key: values[key] + 64 for key in GROWN if type(values.get(key)) is int and values[key] > 1})
    return config


def error_of(class_name, config):
    """Give our count's relative error, or None where transformers cannot build the model."""
    model_class = getattr(transformers, class_name)
    written = json.loads(config.to_json_string(use_diff=False)) | {"architectures": [class_name]}
    try:
        with torch.device("meta"):
            model = model_class(config if model_class.config_class is type(config) else config.get_text_config())
    except Exception:
        return None
    try:
        size = size_config(written, "")
    except Unsized:
        size = None
    return (size.parameters if size else 0) / sum(weight.numel() for weight in model.parameters()) - 1


def errors_of(family, class_name):
    try:
        for config in default_configs(family):
            if (error := error_of(class_name, copy.deepcopy(config))) is not None:
                return [error, error_of(class_name, grown(config)) or 0]
    except Exception:  # a config that has no default
        pass
    return None


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for kind, classes in (("causal", CAUSAL), ("vision-language", VISION_LANGUAGE)):
        tally = Counter()
        for family, class_name in classes.items():
            errors = errors_of(family, class_name)
            worst = max(map(abs, errors)) if errors else None
            outcome = (
                "cannot be built"
                if worst is None
                else "exact"
                if not worst
                else "within 1%"
                if worst < 0.01
                else "wrong"
            )
            tally[outcome] += 1
            if outcome != "exact":
                print(f"{family}: {outcome}", *(f"{error:+.3%}" for error in errors or ()), flush=True)
        print(f"transformers {transformers.__version__}, {len(classes)} {kind} models: {dict(tally)}")


if __name__ == "__main__":
    main()
