"""The built-in tables, and what else a name tells."""

import pytest

from preflight.sizing.model import tables
from preflight.sizing.model.names import is_known_model, size_name
from preflight.sizing.model.typical import typical_model
from tests.support import context_for, verdicts

STEP = {"train.batch_size": 2, "train.seq_len": 64}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", 8_030_261_248),
        ("llama3_1_8b", 8_030_261_248),
        ("/nowhere/Llama-2-7b-hf/original/consolidated.00.pth", 6_738_415_616),
        ("/cache/models--Qwen--Qwen3-8B/snapshots/" + "a" * 40, 8_190_735_360),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", 46_702_792_704),
        ("mistralai/Mistral-7B-Instruct-v0.3", 7_248_023_552),
        ("Qwen/Qwen3-4B-Instruct-2507", 4_022_468_096),
        ("Qwen/Qwen3-30B-A3B-Base", 30_532_122_624),
        ("Qwen/Qwen2.5-VL-7B-Instruct", 8_292_166_656),
        ("google/gemma-2-2b-it", 2_614_341_888),
        ("google/gemma-2b", 2_506_172_416),
        ("google/gemma-3-4b-it", 4_300_079_472),
        ("google/flan-t5-base", 247_577_856),
        ("bert-base-uncased", 109_514_298),
        ("openai/whisper-small", 241_734_912),
        ("google/vit-base-patch16-224", 86_567_656),
        ("timm/resnet50.a1_in1k", 25_557_032),
        ("yolo11n.pt", 2_624_080),
        ("CompVis/stable-diffusion-v1-4", 859_520_964),
    ],
)
def test_a_popular_model_is_known_by_its_name(name, parameters):
    model = size_name(name)
    assert (model.parameters, model.guessed) == (parameters, False)
    assert is_known_model(name)


@pytest.mark.parametrize("table", ["known", "networks"])
def test_every_name_in_a_table_finds_a_whole_model_with_a_source(table):
    for key in tables.keys(table):
        sizes = [size_name(name) for name in key.split()]
        assert all(size.architecture or size.network for size in sizes), key
        assert max(size.parameters for size in sizes) < 1.02 * min(size.parameters for size in sizes), key
        assert tables.entry(table, key)["source"], key


@pytest.mark.parametrize(
    ("name", "relative"),
    [
        ("me/my-llama-3-8b", "llama-3-8b"),
        ("me/llama-3-70b", "llama-3-70b"),
        ("runs/gpt2-xl", "gpt2-xl"),
        ("Qwen/Qwen3-Reranker-4B", "qwen3-4b"),
        ("lvwerra/gpt2-imdb", "gpt2"),
        ("resnet50_8xb32", "resnet50"),
    ],
)
def test_a_name_that_only_resembles_a_known_one_is_a_guess(name, relative):
    size = size_name(name)
    assert (size.parameters, size.guessed) == (size_name(relative).parameters, True)


@pytest.mark.parametrize(
    ("name", "parameters"), [("acme/Novel-13B-chat", 13e9), ("acme/net-1p5b", 1.5e9), ("net_350M", 350e6)]
)
def test_a_size_in_a_name_is_a_guess_with_typical_dimensions(name, parameters):
    size = size_name(name)
    assert (size.parameters, size.guessed, size.approximate) == (parameters, True, True)
    assert context_for(STEP | {"model.path": name}).estimates.gpu.high is not None


def test_an_unknown_size_of_a_known_family_keeps_its_vocabulary():
    assert size_name("google/gemma-3-50b").architecture.logits > 262_000


@pytest.mark.parametrize(
    "name", ["acme/net", "tiny-random-llama-7b", "tiny-random/gpt-oss-120b", "run-10b-tokens", "net-0b", "/", ""]
)
def test_other_names_tell_nothing(name):
    assert size_name(name) is None


@pytest.mark.parametrize("name", ["acme/novel-400b", "acme/llama-3.1-405b", "meta-llama/Llama-3.1-405B-pruned"])
def test_a_guess_never_fails_a_job(name):
    found = verdicts(STEP | {"model.path": name}, {"memory": {"total": "16GiB"}})
    assert (found["memory.gpu"].status, found["memory.host"].status) == ("warn", "warn")


@pytest.mark.parametrize(("total", "active"), [(124e6, None), (1e9, None), (8e9, None), (405e9, None), (30e9, 3e9)])
def test_typical_dimensions_add_up_to_their_size(total, active):
    model = typical_model(int(total), active and int(active)).architecture
    in_layers = sum(stack.repeats * stack.parameters for stack in model.stacks)
    assert in_layers + model.embedding * (1 if model.tied else 2) == pytest.approx(total, rel=0.03)


def test_a_network_scales_with_its_input():
    network = size_name("resnet50").network
    usual = network.sample_bytes("full", "mixed")
    assert network.input_shape == (3, 224, 224)
    assert network.sample_bytes("full", "mixed", (3, 448, 448)) == pytest.approx(4 * usual)
    assert network.sample_bytes("full", "fp32") == pytest.approx(2 * usual, rel=0.05)
    assert network.sample_bytes("adapters", "mixed") is None


def test_a_name_with_a_slash_in_it_is_not_taken_for_a_folder():
    size = size_name("DiT-XL/2")
    assert size.parameters == pytest.approx(675e6, rel=0.001) and not size.guessed
