"""Models that are given by their dimensions, and the further models of a job."""

import pytest

from tests.sizing.model.files import TINY_LLAMA, TINY_LLAMA_PARAMETERS, sizes_for, sizes_of, warnings_of, write_json

LLAMA_3_8B = 8_030_261_248
MEGATRON = {"num_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "ffn_hidden_size": 14336}
MEGATRON |= {"num_query_groups": 8, "swiglu": True, "untie_embeddings_and_output_weights": True, "vocab_size": 128256}


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        (TINY_LLAMA, TINY_LLAMA_PARAMETERS),
        ({key: value for key, value in TINY_LLAMA.items() if key != "model_type"}, TINY_LLAMA_PARAMETERS),
        (MEGATRON, LLAMA_3_8B),
        (
            {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "intermediate_dim": 14336}
            | {"vocab_size": 128256},
            LLAMA_3_8B,
        ),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024, "vocab_size": 50257}, 124_439_808),
        (
            {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024, "vocab_size": 50304, "bias": False},
            124_373_760,
        ),
    ],
)
def test_dimensions_in_any_usual_names_are_counted_exactly(config, parameters):
    model = sizes_for({"model.config": config}).model
    assert (model.parameters, model.guessed) == (parameters, False)


def test_without_a_vocabulary_the_count_is_a_guess():
    sizes = sizes_for({"model.config": {"n_layer": 12, "n_head": 12, "n_embd": 768}})
    assert sizes.model.guessed and "vocab_size" in warnings_of(sizes)


def test_a_width_and_a_depth_alone_are_no_transformer():
    assert sizes_for({"model.config": {"hidden_size": 256, "num_layers": 2}}).model is None


def test_an_impossible_dimension_is_named():
    sizes = sizes_for({"model.config": MEGATRON | {"hidden_size": "wide"}})
    assert sizes.model is None and "model.config: hidden_size" in warnings_of(sizes)


def test_dimensions_change_the_model_that_a_path_names(tmp_path):
    folder = write_json(tmp_path / "config.json", TINY_LLAMA).parent
    for path in (folder, "meta-llama/Llama-3.1-8B", "Qwen/Qwen2.5-VL-3B"):
        model = sizes_of(path, **{"model.config": {"num_layers": 3}}).model
        assert model.architecture.stacks[0].repeats == 3


def test_dimensions_stand_in_for_a_path_that_tells_nothing():
    sizes = sizes_of("acme/net", **{"model.config": MEGATRON})
    assert sizes.model.parameters == LLAMA_3_8B and not warnings_of(sizes)


def test_further_models_are_sized_by_role():
    roles = {"reference": "same", "teacher": "llama-3-8b", "reward": "1.5B", "critic": "acme/net", "vae": "none"}
    sizes = sizes_of("gpt2", **{f"models.{role}": name for role, name in roles.items()})
    counts = {role: model and model.parameters for role, model in sizes.models.items()}
    assert counts == {"reference": 124_439_808, "teacher": LLAMA_3_8B, "reward": 1.5e9, "critic": None}
    assert not sizes.models["reward"].guessed and "point models.critic at" in warnings_of(sizes)


def test_a_pipeline_brings_its_frozen_models_unless_they_are_cached():
    models = sizes_of("stable-diffusion-v1-5").models
    assert (models["vae"].parameters, models["text_encoder"].parameters) == (83_653_863, 123_060_480)
    assert set(sizes_of("stable-diffusion-v1-5", **{"models.text_encoder": "none"}).models) == {"vae"}
