"""Each rule that may fail a job is shown to the program that it copies: the bad job, and then our fix.

Most share this process. A launcher runs in a fork of it, so that torch is imported once.
"""

import argparse
import ctypes
import dataclasses
import importlib
import importlib.metadata
import inspect
import multiprocessing
import os
import re
import runpy
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from preflight import engine
from preflight.evidence import FACT, NEWEST_TRIED, RULES
from preflight.machine.software.environment import read_environment
from preflight.machine.software.library_source import LibrarySource
from preflight.records.arguments import arguments_of
from preflight.records.versions import release
from preflight_checks.settings.refusals import REFUSALS
from tests.checks.cuda import foreign
from tests.job.support import command, scratch_folder, write  # noqa: F401
from tests.runner.virtual_gpu.harness import cuda_torch, on_virtual_gpu
from tests.support import facts_for

PROVEN = set()
CHECKS = Path(__file__).parent.parent / "checks"

pytestmark = pytest.mark.filterwarnings("ignore")


def proves(*rules):
    PROVEN.update(rules)
    return lambda test: test


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_is_listed_only_with_its_proof(rule):
    assert rule in PROVEN


def test_the_checks_name_only_rules_that_are_listed():
    named = {name for path in CHECKS.rglob("*.py") for name in re.findall(r'rule ?= ?"([\w-]+)"', path.read_text())}
    fatal = {refusal.name for refusal in REFUSALS if refusal.is_fatal}
    assert named | fatal <= {*RULES, FACT}


@cuda_torch
@pytest.mark.parametrize("program", NEWEST_TRIED)
def test_no_rule_is_trusted_beyond_the_release_that_is_tried(program):
    assert release(NEWEST_TRIED[program]) <= release(importlib.metadata.version(program))


def failed_rules(job, machine=None):
    job = foreign(job) if isinstance(job, dict) else job
    verdicts = engine.report_on(facts_for(job, machine)).checks
    return {finding.rule for verdict in verdicts for finding in verdict.findings if finding.status == "fail"}


def refused(name):
    """Expect the error that the table of refusals quotes."""
    error = next(refusal.error for refusal in REFUSALS if refusal.name == name)
    return pytest.raises(Exception, match=re.escape(error))


def in_forks(*calls):
    """Run functions side by side, each in a fork, and say of each whether it ended well."""
    forks = [multiprocessing.get_context("fork").Process(target=call) for call in calls]
    for fork in forks:
        fork.start()
    for fork in forks:
        fork.join()
    return [fork.exitcode == 0 for fork in forks]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def runs(*words):
    return subprocess.run([sys.executable, "-S", *words], capture_output=True).returncode == 0


# Python

PARSER = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--depth', type=int)\n"
PARSER += "p.add_argument('--mode', choices=['a', 'b'])\n{}p.parse_args()\n"
BOTH_SPELLINGS = "p.add_argument('--local-rank', '--local_rank', type=int, default=0)\n"


@proves("argparse")
@pytest.mark.parametrize("words", ["--dept=2", "--depht 2", "--depth 2", "--depth x", "--mode c", "--mode a", "more"])
def test_argparse_agrees(words):
    write("run.py", PARSER.format(""))
    assert ("argparse" in failed_rules(command(f"python run.py {words}"))) != runs("run.py", *words.split())


@proves("main-guard")
@pytest.mark.parametrize("guard", ["True", "__name__ == '__main__'"])
def test_a_spawned_process_runs_the_script_again(guard):
    lines = f"import multiprocessing as mp\nif {guard}:\n    mp.set_start_method('spawn', force=True)\n"
    write(
        "run.py", lines + "    p = mp.Process(target=print)\n    p.start()\n    p.join()\n    assert not p.exitcode\n"
    )
    assert ("main-guard" in failed_rules(command("python run.py"), {"platform": "win32"})) != runs("run.py")


# torch and its launchers


@proves("weights-only")
def test_torch_loads_only_weights(monkeypatch):
    torch = pytest.importorskip("torch")
    torch.save({"args": argparse.Namespace()}, "start.pt")
    with refused("weights-only"):
        torch.load("start.pt")
    assert torch.load("start.pt", weights_only=False)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert torch.load("start.pt")


@proves("persistent-workers")
def test_persistent_workers_need_a_worker():
    loader = pytest.importorskip("torch").utils.data.DataLoader
    with refused("persistent-workers"):
        loader([0], persistent_workers=True)
    assert loader([0], persistent_workers=True, num_workers=1).persistent_workers


def scaled_step(dtype, device):
    import torch

    weight = torch.nn.Parameter(torch.ones(2, dtype=getattr(torch, dtype), device=device))
    scaler = torch.amp.GradScaler(device)
    scaler.scale(weight.float().sum()).backward()
    scaler.step(torch.optim.SGD([weight]))


@proves("fp16-weights", "fp16-adapters")
@pytest.mark.parametrize("name", ["fp16-weights", "fp16-adapters"])
def test_fp16_gradients_cannot_be_unscaled(name):
    pytest.importorskip("torch")
    with refused(name):
        scaled_step("float16", "cpu")
    scaled_step("float32", "cpu")


@proves("bf16-weights")
@on_virtual_gpu()
def test_cuda_cannot_unscale_bf16():
    with refused("bf16-weights"):
        scaled_step("bfloat16", "cuda")
    scaled_step("float32", "cuda")


@proves("quant-storage")
@on_virtual_gpu("H100:2", needs=["bitsandbytes"])
def test_fsdp1_shards_no_integers():
    import bitsandbytes
    import torch
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def shard(storage):
        layer = bitsandbytes.nn.Linear4bit(64, 64, bias=False, quant_storage=storage).to("cuda")
        return FullyShardedDataParallel(layer, device_id=0)

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    with refused("quant-storage"):
        shard(torch.uint8)
    shard(torch.bfloat16)


def joins_group(backend, **variables):
    def join():
        os.environ.update(variables, CUDA_VISIBLE_DEVICES="")
        dist.init_process_group(backend, rank=0, world_size=1, store=dist.HashStore())

    dist = pytest.importorskip("torch.distributed")
    return in_forks(join) == [True]


@proves("gloo-interface", "nccl-needs-gpus")
def test_what_a_process_group_needs():
    assert joins_group("gloo", GLOO_SOCKET_IFNAME="lo")
    assert not joins_group("gloo", GLOO_SOCKET_IFNAME="l0")
    assert not joins_group("nccl", NCCL_SOCKET_IFNAME="lo")


@proves("nccl-interface")
@cuda_torch
@pytest.mark.parametrize("setting", ["lo", "=lo", "none0", "=l", "none0,lo"])
def test_nccl_agrees_on_interfaces(setting):
    def start():
        os.environ["NCCL_SOCKET_IFNAME"] = setting
        assert ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0

    importlib.import_module("torch")  # it loads its own NCCL
    machine = {"env": {"NCCL_SOCKET_IFNAME": setting}, "network": {"interfaces": ["lo"]}}
    assert ["nccl-interface" not in failed_rules({"launch.nproc": 2}, machine)] == in_forks(start)


def launches(module, *commands):
    main = pytest.importorskip(module).main
    return in_forks(*(lambda words=words: main(words.split()) for words in commands))


@proves("torch-rank-flag")
@pytest.mark.parametrize(("added", "option"), [("", ""), (BOTH_SPELLINGS, ""), ("", "--use-env")])
def test_torch_passes_each_rank_a_flag(added, option):
    write("run.py", PARSER.format(added))
    words = f"--master_port {free_port()} {option} run.py"
    is_failed = "torch-rank-flag" in failed_rules(command(f"python -m torch.distributed.launch {words}"))
    assert launches("torch.distributed.launch", words) == [not is_failed]


@pytest.mark.parametrize("words", ["run.py -- --depth=24", "-m run -- --depth=24"])
def test_torchrun_drops_two_dashes_after_the_script(words):
    write("run.py", PARSER.format(""))
    assert launches("torch.distributed.run", f"--master_port {free_port()} {words}") == [True]
    assert command(f"torchrun {words}").script.refusal is None


@proves("torchrun-nodes", "torchrun-node-rank")
def test_torchrun_waits_for_each_node():
    def started_as(nodes, *node_ranks, seconds):
        words = f"--nnodes {nodes} --master_addr 127.0.0.1 --master_port {free_port()} --rdzv_conf timeout={seconds}"
        return launches("torch.distributed.run", *(f"{words} --node_rank {one} run.py" for one in node_ranks))

    write("run.py")
    assert started_as(2, 0, seconds=1) == [False]
    assert started_as(2, 0, 0, seconds=1) == [False, False]
    assert started_as(1, 0, seconds=120) == [True]
    assert started_as(2, 0, 1, seconds=120) == [True, True]


# transformers


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def tiny_model(transformers, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=8, **sizes), **options)


@proves("tf32", "bf16", "prefetch")
def test_the_trainer_refuses_settings(transformers, monkeypatch):
    with refused("tf32"):  # no GPU is one that is too old
        transformers.TrainingArguments("out", tf32=True, use_cpu=True)
    transformers.TrainingArguments("out", tf32=False, use_cpu=True)
    with refused("prefetch"):
        transformers.TrainingArguments("out", dataloader_prefetch_factor=2, use_cpu=True)
    transformers.TrainingArguments("out", dataloader_prefetch_factor=2, dataloader_num_workers=1, use_cpu=True)
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: False)
    with refused("bf16"):
        transformers.TrainingArguments("out", bf16=True)
    transformers.TrainingArguments("out", fp16=True)


@proves("zero3-device-map")
def test_zero3_takes_no_device_map(transformers, monkeypatch):
    from transformers.integrations import accelerate

    monkeypatch.setattr(accelerate, "is_deepspeed_zero3_enabled", lambda: True)
    with refused("zero3-device-map"):
        accelerate.check_and_set_device_map("auto")
    accelerate.check_and_set_device_map(None)


def test_the_refusals_that_only_warn_quote_their_libraries(transformers, monkeypatch):
    import accelerate

    monkeypatch.setattr(transformers.utils.import_utils, "is_torch_greater_or_equal", lambda version: False)
    with refused("pickled-weights"):
        transformers.utils.import_utils.check_torch_load_is_safe()
    model = pytest.importorskip("torch").nn.Linear(2, 2)
    model.hf_device_map = {"first": 0, "second": 1}
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(cpu=True)
    monkeypatch.setattr(accelerate.Accelerator, "distributed_type", accelerate.DistributedType.MULTI_GPU)
    with refused("device-map-ranks"):
        accelerator.prepare(model)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@proves("enforced-requirements")
def test_transformers_checks_its_requirements_at_import(transformers, monkeypatch):
    check, version = transformers.dependency_versions_check.__file__, importlib.metadata.version
    importlib.reload(sys.modules["transformers.dependency_versions_check"])
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.1" if name == "tokenizers" else version(name))
    with pytest.raises(ImportError, match="tokenizers"):
        runpy.run_path(check, run_name="transformers.check")


def train_tiny_model(transformers, **settings):
    arguments = transformers.TrainingArguments("out", use_cpu=True, max_steps=1, save_strategy="no", **settings)
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
    transformers.Trainer(tiny_model(transformers), arguments, train_dataset=rows).train()


def load_tiny_model(transformers, in_4bit):
    tiny_model(transformers).save_pretrained("model")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True) if in_4bit else None
    transformers.AutoModelForCausalLM.from_pretrained("model", quantization_config=config)


def generate_with_trl(transformers, use_vllm):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="a", pad_token="a")
    config = trl.GRPOConfig("out", use_cpu=True, bf16=False, use_vllm=use_vllm, vllm_mode="colocate")
    prompts = datasets.Dataset.from_dict({"prompt": ["a"] * 8})
    trl.GRPOTrainer(tiny_model(transformers), lambda **_: [], config, prompts, processing_class=tokenizer)


ZERO = {"zero_optimization": {"stage": 1}}
ASKS_FOR = {
    "flash_attn": lambda library, asks: tiny_model(
        library, attn_implementation="flash_attention_2" if asks else "sdpa"
    ),
    "bitsandbytes": load_tiny_model,
    "deepspeed": lambda library, asks: train_tiny_model(library, deepspeed=ZERO if asks else None),
    "liger_kernel": lambda library, asks: train_tiny_model(library, use_liger_kernel=asks),
    "vllm": generate_with_trl,
}


@proves(*(f"needs-{package}" for package in ASKS_FOR))
@pytest.mark.parametrize("package", [*list(ASKS_FOR)[:-1], pytest.param("vllm", marks=pytest.mark.cuda_torch)])
def test_a_setting_needs_its_package(transformers, package):
    def without_it(asks):
        sys.modules["torch"].set_num_threads(1)  # a fork has none of its parent's threads
        sys.modules[package] = None
        if package == "flash_attn":  # which stands in for it
            sys.modules["kernels"] = None
        for function in vars(transformers.utils.import_utils).values():
            getattr(function, "cache_clear", lambda: None)()
        with pytest.raises(ImportError, match=f"(?i){package[:5]}") if asks else nullcontext():
            ASKS_FOR[package](transformers, asks)

    # Imported here, they are loaded once for all forks.
    assert transformers.Trainer and transformers.LlamaForCausalLM
    assert package != "vllm" or pytest.importorskip("trl").GRPOTrainer
    assert in_forks(lambda: without_it(True)) + in_forks(lambda: without_it(False)) == [True, True]


# What is read from the installed source


@pytest.fixture(scope="module")
def source():
    return LibrarySource(read_environment(sys.executable, {}, []))


def of_trl(*names):
    return [pytest.param(f"trl.{name}", marks=pytest.mark.cuda_torch) for name in names]


def real(full_name):
    package, _, name = full_name.partition(".")
    return getattr(pytest.importorskip(package), name)


@proves("installed-keywords")
@pytest.mark.parametrize(
    "name",
    [
        *(f"transformers.{kind}{part}" for kind in ("", "Seq2Seq") for part in ("Trainer", "TrainingArguments")),
        "peft.LoraConfig",
        *of_trl("SFTConfig", "SFTTrainer", "DPOConfig", "DPOTrainer", "GRPOConfig", "GRPOTrainer", "ModelConfig"),
    ],
)
def test_the_source_gives_a_class_s_keywords_and_defaults(source, name):
    made = real(name)
    read, parameters = arguments_of([name], {name: source.arguments(name)}), inspect.signature(made).parameters
    assert all(map(read.takes, parameters))
    assert not read.takes("no_such_keyword")
    with pytest.raises(TypeError, match="no_such_keyword"):
        made(no_such_keyword=1)
    fields = {field.name: field for field in dataclasses.fields(made)} if dataclasses.is_dataclass(made) else parameters
    assert set(read.defaults) == set(fields)
    assert all(str(fields[one].default) == default for one, default in read.defaults.items() if default)


@proves("installed-names")
@pytest.mark.parametrize(
    "name",
    [
        *(f"transformers.{name}" for name in ("AdamW", "Adafactor", "AutoModel", "LlamaConfig", "logging", "utils")),
        *(f"peft.{name}" for name in ("prepare_model_for_int8_training", "prepare_model_for_kbit_training")),
        *of_trl("DataCollatorForCompletionOnlyLM", "SFTConfig", "setup_chat_format"),
    ],
)
def test_the_source_tells_which_names_are_gone(source, name):
    package, _, last = name.partition(".")
    assert source.lacks(name) != hasattr(pytest.importorskip(package), last)


def test_no_name_that_transformers_exports_is_taken_for_missing(source, transformers):
    assert not [name for name in transformers.__all__[::97] if source.lacks(f"transformers.{name}")]


FLAGS = ["--eval_strategy no", "--evaluation_strategy no", "--eval-strategy no", "--max_grad 1", "--no_such 1"]


@proves("installed-flags")
@pytest.mark.parametrize("flag", [*FLAGS, "--no_dataloader_pin_memory"])
def test_the_parser_of_dataclasses_agrees(source, transformers, flag):
    parse = "HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()"
    write("run.py", f"from transformers import HfArgumentParser, TrainingArguments\n{parse}\n")
    name = "transformers.TrainingArguments"
    machine = {"imports": {"arguments": {name: source.arguments(name)}}}
    rest = transformers.HfArgumentParser(real(name)).parse_known_args(flag.split())[1]
    assert ("installed-flags" in failed_rules(command(f"python run.py {flag}"), machine)) == bool(rest)


@cuda_torch
@pytest.mark.parametrize("flag", [*FLAGS, "--max_seq_length 8", "--max_length 8", "--gpu_ids 0", "--max-restarts 1"])
def test_the_command_of_trl_agrees(source, flag):
    from accelerate.commands.launch import launch_command_parser
    from trl.scripts.sft import make_parser

    rest = make_parser().parse_known_args(flag.split())[1]
    left_by_the_launcher = launch_command_parser().parse_known_args([*rest, "sft.py"])[1]
    machine = {"imports": {"arguments": {"trl sft": source.arguments("trl sft")}}}
    assert ("installed-flags" in failed_rules(command(f"trl sft {flag}"), machine)) == bool(left_by_the_launcher)


# TRL and DeepSpeed


@proves("group-size", "generations", "generation-batch")
@cuda_torch
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_generations": 2},
        {"num_generations": 1},
        {"gradient_accumulation_steps": 4},
        {"per_device_train_batch_size": 3, "generation_batch_size": 16},
        {"per_device_train_batch_size": 2, "generation_batch_size": 16},
    ],
)
def test_trl_agrees_on_groups(changes):
    import trl

    settings = {"per_device_train_batch_size": 2} | changes
    try:
        is_accepted = bool(trl.GRPOConfig("out", use_cpu=True, bf16=False, **settings))
    except ValueError:
        is_accepted = False
    job = command("trl grpo --num_processes 1 " + " ".join(f"--{name} {value}" for name, value in settings.items()))
    assert bool(failed_rules(job, {"packages": {"trl": trl.__version__}})) != is_accepted


@proves("global-batch")
@cuda_torch
@pytest.mark.parametrize("whole", [8, 12, 30, 32])
@pytest.mark.parametrize(("batch", "accumulation"), [(2, 4), (2, None), (None, 4), (None, None)])
def test_deepspeed_agrees_on_batches(whole, batch, accumulation):
    from deepspeed.runtime.config import DeepSpeedConfig

    given = SimpleNamespace(world_size=4, train_batch_size=whole)
    given.train_micro_batch_size_per_gpu, given.gradient_accumulation_steps = batch, accumulation
    DeepSpeedConfig._set_batch_related_parameters(given)
    try:
        DeepSpeedConfig._batch_assertion(given)
        is_accepted = True
    except AssertionError:
        is_accepted = False
    job = {"train.global_batch_size": whole, "train.batch_size": batch, "train.grad_accum": accumulation}
    job = {"requires.packages": ["deepspeed"], "launch.nproc": 4} | {key: value for key, value in job.items() if value}
    assert ("global-batch" in failed_rules(job)) != is_accepted


@proves("deepspeed-rank-flag")
@cuda_torch
@pytest.mark.parametrize(("added", "option"), [("", ""), (BOTH_SPELLINGS, ""), ("", "--no_local_rank")])
def test_deepspeed_passes_each_rank_a_flag(added, option, monkeypatch):
    from deepspeed.launcher import launch, runner

    write("run.py", PARSER.format(added))
    world = runner.encode_world_info({"localhost": [0]})
    monkeypatch.setattr(sys, "argv", ["launch", f"--world_info={world}", *option.split(), "run.py"])
    is_failed = "deepspeed-rank-flag" in failed_rules(command(f"deepspeed {option} run.py"))
    assert in_forks(launch.main) == [not is_failed]


@proves("deepspeed-nvcc")
@cuda_torch
def test_deepspeed_wants_torch_s_major_version_of_nvcc(monkeypatch):
    import torch.utils.cpp_extension
    from deepspeed.ops.op_builder import builder

    def with_nvcc(version):
        nvcc = write(
            f"{version}/bin/nvcc", f"#!/bin/sh\necho Cuda compilation tools, release {version}, V{version}.1\n"
        )
        os.chmod(nvcc, 0o755)
        monkeypatch.setattr(torch.utils.cpp_extension, "CUDA_HOME", os.path.abspath(version))
        return builder.assert_no_cuda_mismatch()

    with pytest.raises(builder.CUDAMismatchException):
        with_nvcc("11.8")
    assert with_nvcc(torch.version.cuda)
