"""Finding a model: in a folder, the cache, the table and its name."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.sizing.model import tables
from preflight.sizing.model.families import all_rules
from tests.sizing.model.files import (
    TINY_LLAMA,
    TINY_LLAMA_PARAMETERS,
    sizes_of,
    warnings_of,
    write_json,
    write_safetensors,
)
from tests.support import context_for

STEP = {"train.batch_size": 2, "train.seq_len": 64}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home" / "hub"


def test_a_folder_that_transformers_saved_in_shards(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**TINY_LLAMA)).bfloat16()
    model.save_pretrained(tmp_path / "saved", max_shard_size="8KB")
    sizes = sizes_of("saved")
    assert sizes.model.parameters == model.num_parameters() == TINY_LLAMA_PARAMETERS
    assert (sizes.model.dtype, sizes.model.weights.total_bytes) == ("bfloat16", 2 * TINY_LLAMA_PARAMETERS)
    assert sizes.model.weights.largest_shard_bytes < sizes.model.weights.total_bytes
    assert not warnings_of(sizes)


def test_a_known_family_reads_one_header_and_still_notices_a_short_shard(tmp_path):
    write_json(tmp_path / "m/config.json", TINY_LLAMA)
    index = {"metadata": {"total_size": 4 * 10**6}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    write_json(tmp_path / "m/model.safetensors.index.json", index)
    write_safetensors(tmp_path / "m/1.safetensors", a=[10**6])
    (tmp_path / "m/2.safetensors").write_bytes(bytes(2 * 10**6))  # no header at all
    assert sizes_of("m").model.weights.total_bytes == 4 * 10**6
    (tmp_path / "m/2.safetensors").write_bytes(bytes(10**6))
    sizes = sizes_of("m")
    assert sizes.model.parameters == TINY_LLAMA_PARAMETERS and "2.safetensors" in warnings_of(sizes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saved_it(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA | {"hidden_size": "16"}), encoding)
    assert sizes_of("config.json").model.parameters == TINY_LLAMA_PARAMETERS


def test_an_unknown_family_is_counted_from_its_weights_and_has_a_wider_range(tmp_path):
    for name, family in (("known", "llama"), ("novel", "novel")):
        write_json(tmp_path / name / "config.json", TINY_LLAMA | {"model_type": family})
        write_safetensors(tmp_path / name / "model.safetensors", weight=[TINY_LLAMA_PARAMETERS + 100])
    known, novel = (context_for(STEP | {"model.path": name}).estimates.gpu for name in ("known", "novel"))
    assert (known.parameters, novel.parameters) == (TINY_LLAMA_PARAMETERS, TINY_LLAMA_PARAMETERS + 100)
    assert novel.low < known.low and novel.high > known.high


def test_dimensions_that_do_not_explain_the_weights_are_dropped(tmp_path):
    write_json(tmp_path / "m/config.json", TINY_LLAMA | {"model_type": "novel"})
    write_safetensors(tmp_path / "m/model.safetensors", weight=[10**8])
    estimate = context_for(STEP | {"model.path": "m"}).estimates.gpu
    assert estimate.parameters == 10**8 and estimate.high is None


def test_an_unknown_family_without_weights_is_a_guess(tmp_path):
    write_json(tmp_path / "m/config.json", TINY_LLAMA | {"model_type": "novel"})
    sizes = sizes_of("m")
    assert sizes.model.guessed and "unknown family" in warnings_of(sizes)


def test_the_cache_is_read_at_its_main_branch_and_wins_over_the_table(cache):
    repository = cache / "models--openai-community--gpt2"
    write_json(repository / "blobs/1", TINY_LLAMA)
    (repository / "snapshots/main1").mkdir(parents=True)
    (repository / "snapshots/main1/config.json").symlink_to("../../blobs/1")
    write_json(repository / "snapshots/main1/model.safetensors.index.json", {"weight_map": {"a": "not-fetched"}})
    write_json(repository / "snapshots/newer/config.json", TINY_LLAMA | {"vocab_size": 7})
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("main1")
    sizes = sizes_of("openai-community/gpt2")
    assert sizes.model.parameters == TINY_LLAMA_PARAMETERS and not warnings_of(sizes)


def test_the_launch_may_move_the_cache(tmp_path):
    write_json(tmp_path / "scratch/models--acme--net/snapshots/1/config.json", TINY_LLAMA)
    assert sizes_of("acme/net").model is None
    moved = sizes_of("acme/net", **{"launch.env": {"HF_HUB_CACHE": str(tmp_path / "scratch")}})
    assert moved.model.parameters == TINY_LLAMA_PARAMETERS


def test_an_adapter_is_sized_by_its_base_model_and_a_cycle_ends(tmp_path):
    write_json(tmp_path / "tuned/adapter_config.json", {"base_model_name_or_path": "gpt2"})
    assert sizes_of("tuned").model.parameters == 124_439_808
    write_json(tmp_path / "tuned/adapter_config.json", {"base_model_name_or_path": "tuned"})
    assert "names no base model" in warnings_of(sizes_of("tuned"))


def test_a_diffusers_pipeline_is_sized_by_its_denoiser(tmp_path):
    write_json(tmp_path / "sd/model_index.json", {})
    write_json(tmp_path / "sd/unet/config.json", {"_class_name": "UNet2DConditionModel"})
    write_safetensors(tmp_path / "sd/unet/diffusion_pytorch_model.safetensors", weight=[860 * 10**6])
    assert sizes_of("sd").model.parameters == 860 * 10**6


def test_a_quantized_config_keeps_its_count_and_its_bits(tmp_path):
    write_json(tmp_path / "m/config.json", TINY_LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    write_safetensors(tmp_path / "m/model.safetensors", packed=[100])
    model = sizes_of("m").model
    assert (model.parameters, model.quant_bits) == (TINY_LLAMA_PARAMETERS, 4)


def test_a_size_in_a_name_is_told_as_a_guess():
    sizes = sizes_of("acme/Novel-13B-chat")
    assert "13B parameters is a guess from its name" in warnings_of(sizes)
    assert all(note.is_undecided for note in sizes.notes)


def test_a_guess_from_an_unknown_config_does_not_beat_the_size_in_the_name(tmp_path):
    misread = TINY_LLAMA | {
        "model_type": "novel",
        "hidden_size": 8192,
        "intermediate_size": 10**5,
        "num_hidden_layers": 40,
    }
    write_json(tmp_path / "Novel-30B/config.json", misread)
    model = sizes_of("Novel-30B").model
    assert (model.parameters, model.guessed) == (30e9, True)


def test_a_single_weights_file_takes_the_dimensions_of_the_model_whose_name_and_count_it_has(tmp_path):
    write_safetensors(tmp_path / "my-llama-3.2-1b.safetensors", weight=[1_235_814_400])
    write_safetensors(tmp_path / "my-llama-3.2-3b.safetensors", weight=[10**6])
    model = sizes_of("my-llama-3.2-1b.safetensors").model
    assert (model.architecture.hidden, model.guessed) == (2048, False)
    assert sizes_of("my-llama-3.2-3b.safetensors").model.architecture is None


def test_a_network_is_recognised_by_its_count(tmp_path):
    write_safetensors(tmp_path / "best.safetensors", weight=[25_557_032])
    assert sizes_of("best.safetensors").model.network == sizes_of("resnet50").model.network


def test_a_pipeline_in_one_file_is_split_into_trained_and_frozen_parts(tmp_path):
    write_safetensors(tmp_path / "dream.safetensors", unet=[859_520_964], vae=[83_653_863], clip=[123_060_480 + 77])
    sizes = sizes_of("dream.safetensors")
    assert (sizes.model.parameters, sizes.models["text_encoder"].parameters) == (859_520_964, 123_060_480)


def test_a_detector_that_its_library_downloads_is_not_missed():
    assert not warnings_of(sizes_of("yolo11n.pt"))


KEYS = sorted(
    {key for family in all_rules().values() for names in family.get("keys", {}).values() for key in names.split()}
)
KEYS += ["architectures", "text_config", "vision_config", "id2label", "quantization_config", "mlp_only_layers", "dtype"]
KEYS += ["layer_types", "per_layer_config", "hybrid_override_pattern", "full_attention_interval", "num_experts"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70) | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*KEYS, "bits"]), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(all_rules())) | st.sampled_from(tables.keys("blueprints")) | VALUES,
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=5),
)
def test_any_config_is_estimated_or_warned_about(tmp_path, family, config):
    write_json(tmp_path / "m/config.json", {"model_type": family} | config)
    ctx = context_for(STEP | {"model.path": "m"})
    if estimate := ctx.estimates.gpu:
        assert 0 <= estimate.low <= estimate.expected <= estimate.sized_high
    else:
        assert warnings_of(ctx.sizes)
