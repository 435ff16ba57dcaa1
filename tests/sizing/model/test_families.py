"""Parameter counts against the models that transformers builds on the meta device."""

import json

import pytest

from preflight.estimate.parameters import trainable_parameters
from preflight.records.sizes import Sizes
from preflight.sizing.model.config import size_config
from preflight.sizing.model.errors import Unsized
from preflight.sizing.model.families import all_rules
from tests.support import context_for

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FAMILIES = [name for name in all_rules() if name in transformers.CONFIG_MAPPING]
HEADS = ("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
NEEDS = {"gpt_neo": {"attention_types": [[["global", "local"], 2]]}}
LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers")


def class_of(family):
    auto = transformers.models.auto.modeling_auto
    tables = [*(getattr(auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS), auto.MODEL_MAPPING_NAMES]
    names = next(table[family] for table in tables if family in table)
    return names if isinstance(names, str) else names[0]


def saved(family, model_class, **changes):
    config = transformers.AutoConfig.for_model(family, architectures=[model_class], **changes)
    return config, json.loads(config.to_json_string(use_diff=False))


def built(config):
    with torch.device("meta"):
        return getattr(transformers, config.architectures[0])(config)


def count(model):
    return sum(weight.numel() for weight in model.parameters())


def shallow(family, model_class):
    defaults = saved(family, model_class)[1]
    return {key: 4 for key in LAYER_KEYS if key in defaults} | NEEDS.get(family, {}), defaults


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_counted_exactly_with_other_than_its_default_sizes(family):
    changes, defaults = shallow(family, class_of(family))
    for key in ("vocab_size", "intermediate_size", "moe_intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim"):
        if isinstance(defaults.get(key), int):
            changes[key] = defaults[key] + 64
    config, written = saved(family, class_of(family), **changes)
    left_out = 1e-4 if family == "umt5" else 0  # it has relative positions in every layer
    assert size_config(written, "").parameters == pytest.approx(count(built(config)), rel=left_out, abs=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_that_a_config_leaves_out_take_the_defaults_of_transformers(family):
    written = saved(family, class_of(family))[1]
    bare = {key: written[key] for key in ("model_type", "architectures")}
    assert size_config(bare, "").parameters == size_config(written, "").parameters


@pytest.mark.parametrize(
    ("family", "model_class", "changes"),
    [
        ("llama", "LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", "LlamaForCausalLM", {"num_key_value_heads": 4, "head_dim": 96}),
        ("llama", "LlamaForSequenceClassification", {"num_labels": 1}),
        ("qwen2", "Qwen2ForTokenClassification", {"num_labels": 9}),
        ("qwen2_moe", "Qwen2MoeForCausalLM", {"mlp_only_layers": [0], "num_experts": 7}),
        ("qwen3_moe", "Qwen3MoeForCausalLM", {"decoder_sparse_step": 2}),
        ("llama4_text", "Llama4ForCausalLM", {"interleave_moe_layer_step": 2}),
        ("deepseek_v2", "DeepseekV2ForCausalLM", {"q_lora_rank": None, "first_k_dense_replace": 1}),
        ("cohere", "CohereForCausalLM", {"use_qk_norm": True}),
        ("falcon", "FalconForCausalLM", {"new_decoder_architecture": True, "num_kv_heads": 71}),
        ("falcon", "FalconForCausalLM", {"multi_query": False, "parallel_attn": False, "bias": True}),
        ("gpt_bigcode", "GPTBigCodeForCausalLM", {"multi_query": False}),
        ("opt", "OPTForCausalLM", {"word_embed_proj_dim": 512, "do_layer_norm_before": False}),
        ("bert", "BertForPreTraining", {}),
        ("bert", "BertForQuestionAnswering", {}),
        ("distilbert", "DistilBertForSequenceClassification", {"num_labels": 5}),
        ("xlm-roberta", "XLMRobertaModel", {}),
        ("electra", "ElectraForPreTraining", {}),
        ("modernbert", "ModernBertForTokenClassification", {}),
        ("t5", "T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 2}),
        ("t5", "T5EncoderModel", {}),
        ("vit", "ViTForImageClassification", {"image_size": 384, "patch_size": 32, "num_labels": 10}),
        ("dinov2", "Dinov2Model", {"use_swiglu_ffn": True}),
    ],
)
def test_switches_and_heads_are_counted_exactly(family, model_class, changes):
    config, written = saved(family, model_class, **shallow(family, model_class)[0] | changes)
    assert size_config(written, "").parameters == count(built(config))


def test_the_tower_of_an_unknown_multimodal_family_is_counted_nearly_and_marked():
    config, written = saved("llava", "LlavaForConditionalGeneration")
    size = size_config(written | {"model_type": "novel", "architectures": []}, "")
    assert size.parameters == pytest.approx(count(built(config)), rel=0.01)
    assert size.approximate and not size.guessed and size.parts[0].name == "vision"


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", None),
        ("mistral", "all-linear"),
        ("mistral", ["k_proj", "down_proj", "lm_head"]),
        ("phi3", ["qkv_proj", "gate_up_proj"]),
        ("gpt2", None),
        ("gpt2", ["c_proj"]),
        ("gpt_neox", None),
        ("bert", None),
        ("t5", None),
    ],
)
def test_adapters_are_counted_as_peft_builds_them(family, targets):
    peft = pytest.importorskip("peft")
    config, written = saved(family, class_of(family), **shallow(family, class_of(family))[0])
    with torch.device("meta"):
        model = peft.get_peft_model(built(config), peft.LoraConfig(r=16, target_modules=targets))
    keys = {"model.method": "lora", "model.lora_rank": 16} | ({"model.lora_targets": targets} if targets else {})
    counted = trainable_parameters(context_for(keys).job, Sizes(size_config(written, "")))
    assert counted == sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize("value", [-1, 0, 1.5, "wide", [1, 2], {}, float("nan"), float("inf"), 10**30])
def test_an_impossible_dimension_is_refused_by_name(value):
    with pytest.raises(Unsized, match="hidden_size"):
        size_config({"model_type": "llama", "hidden_size": value}, "")
