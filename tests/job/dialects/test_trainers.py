"""The frameworks on transformers' Trainer, and the DeepSpeed and accelerate files that go with them."""

import pytest

from preflight.fixes.writing import can_apply, spell
from tests.job.dialects.support import check, config, context, job_of, launched, said, shown, write
from tests.support import verdicts

V100 = {"gpus": [{"name": "V100", "memory": "32GiB", "capability": "7.0", "count": 2}]}
CHECKPOINTING = "train.activation_checkpointing"
ZERO3 = {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}, "bf16": {"enabled": "auto"}}


@pytest.mark.parametrize(
    ("sample", "changes", "expected"),
    [
        ("axolotl", {"fsdp": ["full_shard"]}, {"train.strategy": "fsdp", "train.precision": "bf16-mixed"}),
        (
            "axolotl",
            {"fsdp_version": 2, "fsdp_config.cpu_ram_efficient_loading": True},
            {"train.strategy": "fsdp", "train.precision": "bf16-true", "model.load": "rank0"},
        ),
        ("axolotl", {"fsdp_config.fsdp_activation_checkpointing": True}, {"train.activation_checkpointing": True}),
        ("axolotl", {"gradient_checkpointing": "offload"}, {"train.activation_checkpointing": True}),
        ("axolotl", {"adapter": "lora", "load_in_8bit": True}, {"model.method": "qlora", "model.quant_bits": 8}),
        ("axolotl", {"adapter": "lora", "load_in_4bit": True}, {"model.method": "qlora"}),
        ("axolotl", {"bf16": False}, {"train.precision": "fp32"}),
        ("axolotl", {"fp16": True}, {"train.precision": "fp16-true"}),
        ("axolotl", {"dataloader_num_workers": 2}, {"loader.num_workers": 2, "loader.prefetch_factor": 2}),
        ("axolotl", {"batch_size": 32, "gradient_accumulation_steps": None}, {"train.grad_accum": 8}),
        ("axolotl", {"plugins": ["a.CutCrossEntropyPlugin"]}, {"train.loss": "fused"}),
        ("llamafactory", {"finetuning_type": None}, {"model.method": "lora", "model.lora_targets": ("all-linear",)}),
        ("llamafactory", {"finetuning_type": "lora", "quantization_bit": 4}, {"model.method": "qlora"}),
        ("llamafactory", {"pure_bf16": True}, {"train.precision": "bf16-true"}),
        ("llamafactory", {"disable_gradient_checkpointing": True}, {"train.activation_checkpointing": False}),
        (
            "llamafactory",
            {"use_muon": True, "flash_attn": "fa2"},
            {"optimizer.name": "muon", "train.attention": "flash"},
        ),
        ("trl", {"use_peft": True}, {"model.method": "lora", "model.lora_rank": 16}),
        ("trl", {"num_workers": 3}, {"loader.num_workers": 3}),
        ("trl", {"torch_dtype": "float32"}, {"train.precision": "bf16-mixed"}),
        ("trl", {"optim": "paged_adamw_32bit"}, {"optimizer.name": "paged_adamw"}),
        ("trl", {"fsdp": "full_shard offload"}, {"train.offload": "all", "train.precision": "bf16-mixed"}),
        ("trl", {"fsdp_config.activation_checkpointing": True}, {"train.strategy": "ddp"}),
        ("trl", {"deepspeed": ZERO3}, {"train.strategy": "zero3", "train.offload": "all", "model.load": "direct"}),
        ("trl", {"max_length": None, "max_prompt_length": 100, "max_completion_length": 400}, {"train.seq_len": 500}),
        ("axolotl", {"rl": "simpo", "val_set_size": 0.1}, {"train.objective": "orpo", "train.eval_batch_size": 4}),
        ("axolotl", {"fsdp_config.version": 2, "dp_replicate_size": 2}, {"train.shard_group": 4}),
        ("axolotl", {"tensor_parallel_size": 2}, {"train.tensor_parallel": 2, "train.sequence_parallel": False}),
        ("axolotl", {"flash_attention": True}, {"requires.packages": ("flash_attn",)}),
        ("llamafactory", {"stage": "dpo", "pref_loss": "orpo"}, {"train.objective": "orpo"}),
        ("llamafactory", {"finetuning_type": "freeze"}, {"model.trained_layers": 2}),
        ("llamafactory", {"freeze_vision_tower": False}, {"model.frozen": ("projector",)}),
        (
            "llamafactory",
            {"use_galore": True, "galore_layerwise": True},
            {"optimizer.low_rank": 16, "optimizer.impl": "in-backward"},
        ),
        ("trl", {"optim": "galore_adamw_8bit", "optim_args": "rank=64"}, {"optimizer.low_rank": 64}),
        ("trl", {"attn_implementation": "flex_attention"}, {"train.attention": "sdpa", "requires.packages": ()}),
        ("trl", {"activation_checkpointing": True, "gradient_checkpointing": False}, {CHECKPOINTING: True}),
        ("trl", {"fsdp": "hybrid_shard_zero2"}, {"train.shard_group": "node", "train.reshard": False}),
        ("trl", {"eval_strategy": "no"}, {"train.eval_batch_size": None}),
        ("trl", {"eval_strategy": "steps"}, {"train.eval_batch_size": 8}),
        ("trl", {"teacher_model_name_or_path": "a/b"}, {"train.objective": "distill", "models.teacher": "a/b"}),
        ("deepspeed", {"zero_optimization.stage": 1}, {"requires.operators": ("cpu_adam",)}),
        ("deepspeed", {"optimizer.params.adam_w_mode": False}, {"optimizer.name": "adam"}),
        ("deepspeed", {"bf16.enabled": "auto"}, {"train.precision": "fp32"}),
        ("deepspeed", {"zero_optimization.stage": 0}, {"train.strategy": "ddp", "train.offload": "none"}),
        ("deepspeed", {"train_batch_size": 64}, {"train.batch_size": 4, "train.grad_accum": 16}),
        ("accelerate", {"distributed_type": False}, {"launch.nproc": 1, "launch.device": "auto"}),
        ("accelerate", {"fsdp_config.fsdp_sharding_strategy": "NO_SHARD"}, {"train.strategy": "ddp"}),
        ("accelerate", {"gpu_ids": "1, 3"}, {"launch.env": {"CUDA_VISIBLE_DEVICES": "1,3"}}),
        (
            "accelerate",
            {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3, "offload_param_device": "none"}},
            {"train.strategy": "zero3", "train.offload": "none", "model.load": "direct"},
        ),
    ],
)
def test_keys(sample, changes, expected):
    check(job_of(sample, changes), expected)


@pytest.mark.parametrize(
    ("sample", "changes", "part"),
    [
        ("axolotl", {"tiled_mlp": True}, "tiles"),
        ("axolotl", {"unfrozen_parameters": ["lm_head"]}, "frozen layers"),
        ("llamafactory", {"fp8": True}, "fp8"),
        ("trl", {"vision_tower": "a/clip"}, "vision tower"),
    ],
)
def test_what_is_not_modelled_is_said_and_widens_the_range(sample, changes, part):
    plain, wider = context(config(sample)).estimates.gpu, context(config(sample, changes))
    assert part in said(wider.job)
    gpu = wider.estimates.gpu
    assert gpu.low < plain.low or gpu.high is None or gpu.high > plain.high


@pytest.mark.parametrize(
    ("changes", "text", "cure"),
    [
        ({"fp16": True}, "bf16 and fp16 are both on", "turn one of them off"),
        ({"deepspeed": {"train_micro_batch_size_per_gpu": 99}}, "is 99, but", 'write "auto"'),
    ],
)
def test_what_the_trainer_refuses_at_its_start_is_a_finding(changes, text, cure):
    (note,) = job_of("trl", changes).notes
    assert text in note.text and cure in note.fix and not note.is_undecided


@pytest.mark.parametrize(
    ("machine", "impl"),
    [
        ({"torch": {"version": "2.8.0"}}, "fused"),
        ({"torch": {"version": "2.7.1"}}, "foreach"),
        ({"packages": {"transformers": "4.54.0"}}, "foreach"),
    ],
)
def test_the_default_optimizer_follows_the_installed_releases(machine, impl):
    assert job_of("trl", {"optim": None}, machine=machine).optimizer.impl == impl


def test_a_hidden_default_names_its_framework():
    setting = job_of("llamafactory").settings["train.activation_checkpointing"]
    assert shown(setting) == (True, "framework", "LLaMA-Factory's default")


def test_automatic_bf16_follows_the_gpu():
    assert job_of("axolotl", machine=V100).train.precision == "fp16-true"


def test_a_deepspeed_file_is_found_from_the_root_of_its_repository_and_takes_the_fix():
    write("repo/ds/z3.json", ZERO3)
    ctx = context(write("repo/examples/a/run.yaml", "base_model: m\nsequence_len: 64\ndeepspeed: ds/z3.json"))
    check(ctx.job, {"train.strategy": "zero3", "train.precision": "bf16-mixed"})
    lines = spell(["train.offload"], ctx.job, ctx.what_if({"train.offload": "none"}).job)
    assert lines == '# in repo/ds/z3.json\n"zero_optimization": {"offload_param": {"device": "none"}}'


def test_a_missing_deepspeed_file_warns_and_fails_nothing():
    job = job_of("axolotl", {"deepspeed": "absent.json", "preflight": {"model": {"params": "70B"}}})
    found = verdicts(job)
    assert "absent.json: no such file" in said(job)
    assert (found["job.config"].status, found["memory.gpu"].status) == ("warn", "warn")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("kind", "recipe", "precision"),
    [
        ("FSDP", {}, "bf16-mixed"),
        ("MULTI_GPU", {}, "bf16-true"),
        ("MULTI_GPU", {"torch_dtype": None, "bf16": None}, "bf16-mixed"),
    ],
)
def test_a_recipe_and_an_accelerate_config_settle_the_precision_in_either_order(kind, recipe, precision, order):
    paths = [config("trl", recipe), config("accelerate", {"distributed_type": kind})]
    check(context(*paths[::order]).job, {"train.precision": precision, "launch.nproc": 4, "train.batch_size": 4})


def test_pure_bf16_is_not_offered_where_the_engine_adds_copies():
    ctx = context(config("llamafactory", {"deepspeed": ZERO3}))
    assert not can_apply(["train.precision"], ctx.what_if({"train.precision": "bf16-true"}).job)


def test_flags_are_read_as_the_trainers_and_fixed_as_flags():
    ctx = launched("python train.py --per_device_train_batch_size 4 --gradient_checkpointing --lr 1")
    check(ctx.job, {"train.batch_size": 4, "train.activation_checkpointing": True})
    assert not ctx.job.is_certain("model.method")  # the script may add adapters
    changed = ctx.what_if({"train.batch_size": 2}).job
    assert spell(["train.batch_size"], ctx.job, changed) == "--per_device_train_batch_size 2"


def test_a_script_with_adapter_keys_of_its_own_is_not_taken_for_a_full_fine_tune():
    job = job_of("trl", {"lora_enable": True, "lora_r": 64})
    assert (job.model.method, job.origin("model.method"), job.model.lora_rank) == ("lora", "guessed", 64)


def test_a_switch_that_only_the_run_knows_puts_the_defaults_in_doubt():
    job = job_of("llamafactory", {"enable_liger_kernel": "$LIGER"})
    assert "enable_liger_kernel is not known" in said(job)
    assert not job.is_certain("train.loss")


def test_a_wrong_value_is_named_with_its_cure():
    (note,) = job_of("axolotl", {"micro_batch_size": "four"}).notes
    assert "axolotl.yaml: micro_batch_size is 'four'" in note.text
    assert "whole number" in note.fix
