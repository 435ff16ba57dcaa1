"""What loading does to the GPU's peak: under TRL, under Unsloth, and before a model is sharded."""

import re

import pytest

from preflight import GiB
from tests.job.dialects.support import fix, launched, write
from tests.support import context_for, text_of, verdicts

FLAGS = "--model_name_or_path meta-llama/Llama-3.1-8B --dataset_name d --dtype bfloat16 --use_peft"
QLORA = f"{FLAGS} --load_in_4bit"


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_trl(version):
    return {"packages": {"trl": version, "transformers": "5.1"}}


@pytest.mark.parametrize(
    ("line", "version", "device_map"),
    [
        (f"python -m trl.scripts.sft {FLAGS}", "1.5.0", "auto"),
        (f"python -m trl.scripts.sft {FLAGS}", "1.4.0", None),
        (f"python -m trl.scripts.sft {QLORA}", "1.7.0", None),
        (f"python -m trl.scripts.sft {QLORA}", "1.8.0", "auto"),
        (f"python -m trl.scripts.grpo {FLAGS}", "0.26.0", "auto"),
        (f"torchrun --nproc_per_node 2 -m trl.scripts.sft {FLAGS}", "1.21.0", None),
    ],
)
def test_trl_spreads_a_lone_ranks_model(line, version, device_map):
    assert launched(line, with_trl(version)).job.model.device_map == device_map


def test_an_unknown_release_of_trl_may_spread_it():
    gpu = launched(f"python -m trl.scripts.sft {FLAGS}").estimates.gpu
    assert gpu.low < 4 * GiB < 15 * GiB < gpu.expected


def trl_script(*lines):
    write("train.py", "\n".join(["from trl import SFTConfig, SFTTrainer", *lines]))


@pytest.mark.parametrize(("model", "device_map"), [("'gpt2'", "auto"), ("load('gpt2')", None)])
def test_only_a_trainer_that_loads_the_model_spreads_it(model, device_map):
    load = "from transformers import AutoModelForCausalLM; load = AutoModelForCausalLM.from_pretrained"
    trl_script(load, f"SFTTrainer(model={model}, args=SFTConfig(output_dir='o')).train()")
    assert launched("python train.py", with_trl("1.0.0")).job.model.device_map == device_map


@pytest.mark.parametrize(
    ("command", "version", "upcasts"),
    [("sft", "0.25.1", True), ("sft", "0.26.0", False), ("dpo", "0.28.0", True), ("dpo", "0.29.0", False)],
)
def test_newer_trl_leaves_a_quantized_model_in_16_bits(command, version, upcasts):
    assert launched(f"trl {command} {QLORA}", with_trl(version)).job.model.kbit_upcast == upcasts


def test_a_script_may_still_upcast_it():
    trl_script(
        "import peft, transformers",
        "net = transformers.AutoModelForCausalLM.from_pretrained('gpt2', load_in_4bit=True)",
        "net = peft.prepare_model_for_kbit_training(net)",
        "SFTTrainer(model=net, peft_config=peft.LoraConfig(), args=SFTConfig(output_dir='o')).train()",
    )
    model = launched("python train.py", with_trl("1.21.0")).job.model
    assert model.method == "qlora" and model.kbit_upcast


# The longest sample that fits each card, from Unsloth's own benchmarks (docs.unsloth.ai): rank 32, batch 1.
@pytest.mark.parametrize(
    ("model", "tokens", "card"),
    [("3.1-8B", 40_724, 16), ("3.1-8B", 153_977, 40), ("3.1-8B", 342_733, 80), ("3.3-70B-Instruct", 89_389, 80)],
)
def test_unsloth_fills_the_cards_that_it_says(model, tokens, card):
    trl_script(
        "from unsloth import FastLanguageModel",
        f"net, _ = FastLanguageModel.from_pretrained('meta-llama/Llama-{model}', max_seq_length={tokens})",
        "net = FastLanguageModel.get_peft_model(net, r=32)",
        "config = SFTConfig(output_dir='o', per_device_train_batch_size=1, optim='adamw_8bit', bf16=True)",
        "SFTTrainer(model=net, args=config).train()",
    )
    gpu = launched("python train.py", with_trl("0.24.0")).estimates.gpu
    assert 0.85 * card * GiB < gpu.expected < card * GiB < gpu.high


@pytest.mark.parametrize("keywords", ["", "bf16=is_bfloat16_supported(), fp16=not is_bfloat16_supported()"])
def test_unsloth_takes_fp16_on_a_card_without_bf16(keywords):
    trl_script(
        "from unsloth import FastLanguageModel, is_bfloat16_supported",
        "net, _ = FastLanguageModel.from_pretrained('meta-llama/Llama-3.1-8B')",
        f"SFTTrainer(model=FastLanguageModel.get_peft_model(net), args=SFTConfig({keywords})).train()",
    )
    t4 = {"gpus": [{"name": "Tesla T4", "memory": "15GiB", "capability": "7.5"}]}
    assert launched("python train.py", t4).job.train.precision == "fp16-mixed"
    assert launched("python train.py").job.train.precision == "bf16-mixed"


# Peaks in GiB that fms-acceleration published, in scripts/benchmarks/refs/a100_80gb.csv at 24bdadb.
@pytest.mark.parametrize(
    ("ranks", "batch", "upcasts", "peak"), [(1, 4, True, 39.86), (1, 8, True, 56.39), (2, 4, False, 26.21)]
)
def test_quantized_experts_run_one_at_a_time(ranks, batch, upcasts, peak):
    model = {"path": "mixtral-8x7b", "method": "qlora", "double_quant": True, "kbit_upcast": upcasts}
    model |= {"lora_rank": 16, "lora_targets": ["q_proj", "k_proj", "v_proj", "o_proj"], "lora_dropout": 0.1}
    train = {"batch_size": batch, "seq_len": 4096, "precision": "bf16-true", "autocast": True, "strategy": "fsdp"}
    train |= {"activation_checkpointing": True, "attention": "flash"}
    job = {"model": model, "train": train, "launch.nproc": ranks}
    gpu = context_for(job, {"packages": {"transformers": "4.48.1"}}).estimates.gpu
    assert gpu.allocated == pytest.approx(peak * GiB, rel=0.06)


NOT_WHOLE = {"model.whole_on_gpu": False}
SHARDING_SCRIPT = """
import os, torch, deepspeed
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
from transformers import AutoModelForCausalLM
torch.distributed.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
model = AutoModelForCausalLM.from_pretrained("meta-llama/Llama-3.1-70B", dtype=torch.bfloat16)
{}
torch.optim.SGD(model.parameters()).step()
"""


@pytest.mark.parametrize(
    ("lines", "origin"),
    [
        ("model = FSDP(model.cuda())", "stated"),
        ("model.to('cuda'); fully_shard(model)", "stated"),
        ("model = model.to(rank); model = FSDP(model)", "guessed"),
        ("model = FSDP(model, device_id=rank)", None),
        ("fully_shard(model); model.to('cuda')", None),
        ("model.to(torch.bfloat16); fully_shard(model)", None),
        ("torch.zeros(1).cuda(); fully_shard(model)", None),
    ],
)
def test_a_model_that_is_moved_whole_before_it_is_sharded(lines, origin):
    write("train.py", SHARDING_SCRIPT.format(lines))
    job = launched("torchrun --nproc_per_node 8 train.py").job
    assert job.model.whole_on_gpu == bool(origin)
    if origin:
        assert job.origin("model.whole_on_gpu") == origin
        verdict = verdicts(job)["memory.gpu"]
        assert verdict.status != "pass" and "peak during loading" in text_of(verdict)
        assert re.fullmatch(r"# remove \.(to|cuda)\(\.\.\.\) at train.py:9", fix(context_for(job), NOT_WHOLE))


def test_moving_it_whole_is_cured_and_is_nothing_under_zero_init():
    job = {"model.path": "llama-3.1-70b", "model.method": "lora", "model.whole_on_gpu": True, "launch.nproc": 8}
    job |= {"train.precision": "bf16-true", "train.batch_size": 1, "train.seq_len": 512, "train.strategy": "zero3"}
    verdict = verdicts(job)["memory.gpu"]
    assert verdict.status == "fail" and verdict.fixes[0].set == NOT_WHOLE
    assert verdicts(job | {"model.load": "direct"})["memory.gpu"].status == "pass"


GRPO = f"trl grpo {FLAGS} --num_processes 2 --use_vllm --vllm_mode colocate --per_device_train_batch_size 4"


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("0.15", "warn"),
        ("0.15 --vllm_tensor_parallel_size 2", "pass"),
        ("0.15 --load_in_4bit", "pass"),
        ("0.3", "pass"),
    ],
)
def test_vllms_share_must_hold_its_weights(flags, status):
    line = f"{GRPO} --vllm_gpu_memory_utilization {flags}"
    verdict = verdicts(launched(line, with_trl("1.21.0")).job, with_trl("1.21.0"))["memory.gpu"]
    assert verdict.status == status
    if status == "warn":
        assert verdict.fixes[0].paste == "--vllm_gpu_memory_utilization 0.25"
