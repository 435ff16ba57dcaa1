"""Blueprints against the models that transformers builds on the meta device.

`benchmarks/model_families.py` compares every family; here are those that people train most, with other sizes than
the ones that the blueprints were derived from.
"""

import copy
import json

import pytest

from preflight.sizing.model import tables
from preflight.sizing.model.config import size_config
from preflight.sizing.model.errors import Unsized
from preflight.sizing.model.expressions import evaluate
from preflight.sizing.model.names import size_name

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DECODERS = "llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 phi3 olmo2 cohere starcoder2 granite smollm3"
DECODERS += " qwen3_5_text qwen3_5_moe_text qwen3_next gemma3_text gemma3n_text gemma4_text llama4_text glm4 glm4_moe"
DECODERS += " glm4_moe_lite gpt_oss deepseek_v3 olmo3 jamba falcon_h1 nemotron_h bamba mamba mamba2 lfm2 minimax_m2"
MULTIMODAL = "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe gemma3 gemma4 llama4 mllama glm4v llava"
MULTIMODAL += " mistral3 paligemma idefics3 internvl"
GROWN = ("vocab_size", "intermediate_size", "moe_intermediate_size", "out_hidden_size", "num_experts")


def built(settings, class_name=None):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    with torch.device("meta"):
        return getattr(transformers, class_name or tables.entry("blueprints", settings["model_type"])["class"])(config)


def count(module):
    return sum(weight.numel() for weight in module.parameters())


def resized(settings):
    """Make a config wider, and shallow enough to build at once."""
    changed = {key: resized(value) if isinstance(value, dict) else value for key, value in settings.items()}
    changed |= {key: settings[key] + 64 for key in GROWN if isinstance(settings.get(key), int)}
    is_listed = any(isinstance(value, list) and "layer" in key for key, value in settings.items())
    return changed | {key: 4 for key in ("num_hidden_layers", "depth") if key in settings and not is_listed}


def default(family):
    return json.loads(json.dumps(transformers.AutoConfig.for_model(family).to_dict()))


@pytest.mark.parametrize("family", (DECODERS + " " + MULTIMODAL).split())
def test_a_family_is_counted_exactly_with_other_than_its_default_sizes(family):
    settings = resized(default(family))
    assert size_config(settings, "").parameters == count(built(settings))


@pytest.mark.parametrize("family", (DECODERS + " " + MULTIMODAL).split())
def test_keys_that_a_config_leaves_out_take_the_defaults_of_transformers(family):
    assert size_config({"model_type": family}, "").parameters == size_config(default(family), "").parameters


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen3_next", "num_hidden_layers": 7, "full_attention_interval": 3, "num_experts": 4},
        {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*E", "mamba_d_conv": 3},
        {"model_type": "lfm2", "num_hidden_layers": 5, "full_attn_idxs": [1, 4], "block_ff_dim": 999},
        {"model_type": "granitemoehybrid", "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
        {"model_type": "jamba", "num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1},
        {"model_type": "glm4_moe", "num_hidden_layers": 5, "first_k_dense_replace": 3, "use_qk_norm": True},
        {"model_type": "deepseek_v3", "num_hidden_layers": 4, "q_lora_rank": None, "attention_bias": True},
        {"model_type": "qwen3_moe", "num_hidden_layers": 5, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        {"model_type": "llama4_text", "num_hidden_layers": 4, "interleave_moe_layer_step": 2},
        {"model_type": "qwen2_5_vl", "hidden_size": 256, "num_hidden_layers": 2, "tie_word_embeddings": True},
        {"model_type": "llava", "text_config": {"model_type": "qwen2", "num_hidden_layers": 2}},
        {"model_type": "llava", "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False}},
        {
            "model_type": "gemma4_text",
            "num_hidden_layers": 12,
            "attention_k_eq_v": True,
            "global_head_dim": 384,
            "num_global_key_value_heads": 2,
        },
    ],
    ids=lambda settings: settings["model_type"],
)
def test_a_config_as_it_was_published_is_counted_exactly(settings):
    assert size_config(settings, "").parameters == count(built(settings))


@pytest.mark.parametrize(
    ("family", "class_name"),
    [
        ("qwen3_next", "Qwen3NextForSequenceClassification"),
        ("qwen3_next", "Qwen3NextForTokenClassification"),
        ("jamba", "JambaModel"),
    ],
)
def test_other_heads_are_counted_exactly(family, class_name):
    settings = {"model_type": family, "num_hidden_layers": 4, "num_labels": 3, "architectures": [class_name]}
    assert size_config(settings, "").parameters == count(built(settings, class_name))


def test_a_model_with_code_of_its_own_is_guessed_to_be_the_class_that_it_names():
    copied = {"model_type": "novel", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 4}
    size = size_config(copied, "")
    assert (size.parameters, size.guessed) == (count(built(copied | {"model_type": "deepseek_v3"})), True)


def test_the_parts_of_a_vision_language_model_are_told_apart():
    settings = resized(default("qwen2_5_vl"))
    size, model = size_config(settings, ""), built(settings)
    visual = model.model.visual
    assert size.part_parameters("projector") == count(visual.merger)
    assert size.part_parameters("vision") == count(visual) - count(visual.merger)
    assert size.part_parameters("language") == count(model.model.language_model) + count(model.lm_head)
    assert (size.parts[0].merge, size.parts[0].architecture.stacks[0].repeats, size.approximate) == (4, 4, False)


def test_a_hybrid_has_layers_of_each_kind():
    stacks = {stack.mixer: stack for stack in size_name("Qwen3.5-35B-A3B").architecture.stacks}
    linear, attention = stacks["linear"], stacks["attention"]
    assert (linear.repeats, linear.query_width, linear.state_width) == (30, 0, 32 * 128 * 128)
    assert (attention.repeats, attention.heads, attention.query_width, attention.key_width) == (10, 16, 4096, 512)
    experts = {linear.role: linear for linear in attention.linears if linear.copies > 1}
    assert (experts["down"].inputs, experts["down"].copies, experts["down"].uses) == (512, 256, 8)


@pytest.mark.parametrize("value", [-7, 1.5, "wide", [1, 2], {}, float("nan"), 10**30])
def test_an_impossible_dimension_is_refused_by_name(value):
    with pytest.raises(Unsized, match="hidden_size"):
        size_config({"model_type": "jamba", "hidden_size": value}, "")


def test_too_short_a_list_of_layers_is_refused_by_name():
    with pytest.raises(Unsized, match="layer_types"):
        size_config({"model_type": "qwen3_next", "layer_types": ["full_attention"]}, "")


def test_a_formula_never_multiplies_text():
    with pytest.raises(TypeError, match="name is not a number"):
        evaluate("name*1000", lambda _: "text")


def test_a_family_that_is_counted_wrongly_is_only_a_guess():
    assert size_config({"model_type": "zamba2"}, "").guessed
    assert not size_config({"model_type": "jamba"}, "").guessed
