"""Finding a model: in a folder, the cache, the table and its name."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.sizing.model.names import size_name
from preflight.sizing.model.shape import packaged
from tests.sizing.model.files import (
    TINY_LLAMA,
    TINY_LLAMA_PARAMETERS,
    sizes_of,
    warnings_of,
    write_json,
    write_safetensors,
)
from tests.support import context_for, verdicts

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


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", 8_030_261_248),
        ("llama3_1_8b", 8_030_261_248),
        ("/nowhere/Llama-2-7b-hf/original/consolidated.00.pth", 6_738_415_616),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", 46_702_792_704),
        ("mistralai/Mistral-7B-Instruct-v0.3", 7_248_023_552),
        ("Qwen/Qwen3-4B-Instruct-2507", 4_022_468_096),
        ("Qwen/Qwen3-30B-A3B-Base", 30_532_122_624),
        ("google/gemma-2-2b-it", 2_614_341_888),
        ("google/gemma-2b", 2_506_172_416),
        ("google/flan-t5-base", 247_577_856),
        ("bert-base-uncased", 109_514_298),
        ("openai/whisper-small", 241_734_912),
        ("google/vit-base-patch16-224", 86_567_656),
        ("timm/resnet50.a1_in1k", 25_557_032),
    ],
)
def test_a_popular_model_is_known_by_its_name(name, parameters):
    model = sizes_of(name).model
    assert (model.parameters, model.guessed) == (parameters, False)


def test_every_name_in_the_table_finds_its_own_line():
    for names, entry in packaged("known.json").items():
        sizes = {size_name(name) for name in names.split()}
        assert len(sizes) == 1, names
        size = sizes.pop()
        assert not size.guessed and (size.parameters == entry if isinstance(entry, int) else size.architecture), names
        if size.architecture:
            assert size.architecture.hidden == entry.get("hidden", size.architecture.hidden), names


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("acme/Novel-13B-chat", 13e9), ("acme/net-1p5b", 1.5e9), ("net_350M", 350e6), ("me/my-llama-3-8b", 8_030_261_248)],
)
def test_a_size_in_a_name_is_a_guess(name, parameters):
    sizes = sizes_of(name)
    assert (sizes.model.parameters, sizes.model.guessed) == (parameters, True)
    assert "a guess from its name" in warnings_of(sizes)


@pytest.mark.parametrize("name", ["acme/net", "tiny-random-llama-7b", "yolo11m.pt", "run-10b-tokens", "net-0b", "/"])
def test_other_names_tell_nothing(name):
    assert size_name(name) is None


def test_a_guess_never_fails_a_job():
    found = verdicts(STEP | {"model.path": "acme/novel-400b"}, {"memory": {"total": "16GiB"}})
    assert (found["memory.gpu"].status, found["memory.host"].status) == ("warn", "warn")


KEYS = sorted(
    {
        key
        for family in packaged("families.json").values()
        for names in family.get("keys", {}).values()
        for key in names.split()
    }
)
KEYS += ["architectures", "text_config", "vision_config", "id2label", "quantization_config", "mlp_only_layers", "dtype"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70) | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*KEYS, "bits"]), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(packaged("families.json"))) | VALUES,
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=5),
)
def test_any_config_is_estimated_or_warned_about(tmp_path, family, config):
    write_json(tmp_path / "m/config.json", {"model_type": family} | config)
    ctx = context_for(STEP | {"model.path": "m"})
    if estimate := ctx.estimates.gpu:
        assert 0 <= estimate.low <= estimate.expected <= estimate.sized_high
    else:
        assert warnings_of(ctx.sizes)
