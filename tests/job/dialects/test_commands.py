"""Frameworks whose command holds the whole config, and the script's defaults under it."""

import pytest

from preflight.job.configs import read_invocation
from preflight.job.invocation import Invocation
from preflight.job.scope import Scope
from tests.job.dialects.support import check, fix, launched, said, write
from tests.support import context_for

QWEN = "Qwen/Qwen2.5-7B"
TRL = f"--model_name_or_path {QWEN} --dataset_name birds"
SWIFT = f"swift sft --model {QWEN} --dataset birds"
VERL = f"python -m verl.trainer.main_ppo actor_rollout_ref.model.path={QWEN}"
RAY = f"python -m openrlhf.cli.train_ppo_ray --actor.model_name_or_path {QWEN}"
MEGATRON = (
    "torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 8 --hidden-size 1024 --num-attention-heads 8 "
    "--seq-length 2048 --micro-batch-size 2 --global-batch-size 64"
)
SDXL = "--pretrained_model_name_or_path stabilityai/stable-diffusion-xl-base-1.0 --train_batch_size 2"
KOHYA = "python flux_train_network.py --pretrained_model_name_or_path f.safetensors --network_module networks.lora_flux"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            f"trl sft {TRL}",
            {"train.activation_checkpointing": True, "train.precision": "bf16-mixed", "train.seq_len": 1024},
        ),
        (f"trl dpo {TRL}", {"train.objective": "dpo", "train.framework": "trl"}),
        (f"trl sft {TRL} --use_peft", {"model.dtype": "float32"}),
        (f"python mine.py {TRL}", {"train.seq_len": None}),
        (f"trl reward {TRL}", {"train.objective": "reward"}),
        (f"python online_dpo.py {TRL}", {"train.objective": "grpo"}),
        (f"python run_sft.py {TRL} --beta 1", {"train.objective": "supervised"}),
        (
            f"trl grpo {TRL} --use_vllm --vllm_mode colocate --gradient_accumulation_steps 4",
            {"generation.engine": "vllm", "generation.batch_size": 32, "models.reference": "none"},
        ),
        (f"trl grpo {TRL} --beta 0.04", {"generation.engine": "transformers", "models.reference": None}),
        (SWIFT, {"model.method": "lora", "train.batch_size": 1, "train.grad_accum": 16, "model.device_map": "auto"}),
        (f"NPROC_PER_NODE=8 {SWIFT}", {"train.grad_accum": 2, "model.device_map": None}),
        (f"{SWIFT} --deepspeed zero3_offload", {"train.strategy": "zero3", "train.offload": "all"}),
        (f"{SWIFT} --train_type full --deepspeed zero2", {"train.precision": "bf16-mixed"}),
        (f"{SWIFT} --quant_method bnb --quant_bits 4", {"model.method": "qlora"}),
        (f"swift rlhf --model {QWEN}", {"train.objective": "dpo"}),
        (
            f"swift rlhf --rlhf_type grpo --model {QWEN} --max_length 1000 --use_vllm true --sleep_level 1",
            {"train.seq_len": 1512, "generation.sleeps": True, "generation.memory_fraction": 0.9},
        ),
        (f"megatron sft --model {QWEN} --tuner_type lora", {"model.method": "lora", "train.strategy": "zero1"}),
        (VERL, {"launch.nproc": 8, "train.objective": "ppo", "models.critic": "same", "models.reference": "none"}),
        (
            f"{VERL} actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.actor.ppo_max_token_len_per_gpu=99",
            {"train.batch_size": 1, "train.seq_len": 99},
        ),
        (f"srun --nodes 1 --ntasks 1 {VERL} trainer.nnodes=2", {"launch.nproc": 8, "launch.nnodes": 2}),
        ("python text_generation.py --tensor-model-parallel-size 2 --seq-length 99", {"train.seq_len": None}),
        (f"{VERL} actor_rollout_ref.actor.ppo_micro_batch_size=16", {"train.batch_size": 2}),
        (f"{VERL} actor_rollout_ref.actor.fsdp_config.optimizer_offload=True", {"train.offload": "none"}),
        (
            f"{VERL} actor_rollout_ref.actor.megatron.tensor_model_parallel_size=4",
            {"train.tensor_parallel": 4, "train.strategy": "zero1"},
        ),
        (
            f"torchrun -m verl.trainer.fsdp_sft_trainer model.partial_pretrain={QWEN} model.lora_rank=8",
            {"model.path": QWEN, "model.method": "lora", "train.batch_size": 4},
        ),
        (RAY, {"launch.nproc": 8, "generation.engine": "server", "models.reference": "none", "models.critic": "none"}),
        (
            f"{RAY} --train.colocate_all --reward.model_name_or_path a/rm",
            {
                "train.objective": "ppo",
                "generation.engine": "vllm",
                "models.reference": "same",
                "models.critic": "a/rm",
            },
        ),
        (
            f"deepspeed --module openrlhf.cli.train_dpo --pretrain {QWEN} --adam_offload --lora_rank 8",
            {"train.objective": "dpo", "train.seq_len": 512, "train.offload": "optimizer", "model.method": "lora"},
        ),
        (f"{MEGATRON} --tensor-model-parallel-size 2", {"train.grad_accum": 8, "train.sequence_parallel": False}),
        (f"{MEGATRON} --recompute-granularity full", {"train.activation_checkpointing": True}),
        (f"{MEGATRON} --recompute-granularity selective", {"train.activation_checkpointing": False}),
        (f"python train_text_to_image.py {SDXL} --use_8bit_adam", {"optimizer.name": "adamw_8bit"}),
        (
            f"accelerate launch --mixed_precision bf16 train_dreambooth_lora_sdxl.py {SDXL}",
            {"model.method": "lora", "model.lora_rank": 4, "train.precision": "bf16-mixed", "model.dtype": "bfloat16"},
        ),
        (
            f"{KOHYA} --cache_text_encoder_outputs",
            {"model.path": "black-forest-labs/FLUX.1-dev", "models.text_encoder": "none"},
        ),
        (
            "litgpt finetune_lora microsoft/phi-2 --quantize bnb.nf4",
            {"model.path": "microsoft/phi-2", "model.method": "qlora"},
        ),
    ],
)
def test_commands(line, expected):
    check(launched(line).job, expected)


@pytest.mark.parametrize(
    ("line", "changes", "lines"),
    [
        (f"trl sft {TRL} --bf16 True", {"train.precision": "fp16-mixed"}, "--fp16 true\n--bf16 false"),
        (f"trl sft {TRL} --fp16", {"train.precision": "bf16-mixed"}, "--bf16 true\n# leave out --fp16"),
        (f"trl sft {TRL} --optim galore_adamw", {"model.method": "lora"}, None),
        (f"trl sft {TRL} --fsdp full_shard", {"train.strategy": "zero3"}, None),
        (f"trl grpo {TRL} --max_prompt_length 100", {"train.seq_len": 300}, "--max_completion_length 200"),
        (f"{SWIFT} --deepspeed zero2", {"train.strategy": "zero3"}, "--deepspeed zero3"),
        (SWIFT, {"train.seq_len": 512}, "--max_length 512"),
        (VERL, {"train.batch_size": 2}, "++actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2"),
        (RAY, {"train.activation_checkpointing": True}, "--actor.gradient_checkpointing_enable"),
        (f"python -m openrlhf.cli.train_sft --pretrain {QWEN}", {"train.strategy": "zero3"}, "--zero_stage 3"),
        (MEGATRON, {"train.strategy": "zero1"}, "--use-distributed-optimizer"),
        (f"python train_dreambooth.py {SDXL}", {"train.activation_checkpointing": True}, "--gradient_checkpointing"),
        (f"python train_dreambooth.py {SDXL}", {"model.method": "lora"}, None),
        ("yolo train model=yolo11n.pt data=birds.yaml", {"train.batch_size": 4}, "batch=4"),
        ("python train.py batch_size=8 --num-workers 4", {"train.batch_size": 4}, "batch_size=4"),
    ],
)
def test_a_fix_is_one_that_the_program_takes(line, changes, lines):
    assert fix(launched(line), changes) == lines


def test_a_degree_that_only_the_run_knows_is_a_guess():
    job = launched(f"{MEGATRON} --tensor-model-parallel-size $TP").job
    assert not job.is_certain("train.tensor_parallel")
    assert "--tensor-model-parallel-size is not known before the run" in said(job)


@pytest.mark.parametrize(("launcher", "is_certain"), [("torchrun", True), ("accelerate launch", False)])
def test_an_accelerate_config_that_we_cannot_see_may_shard_the_model(launcher, is_certain):
    assert launched(f"{launcher} train.py {TRL}").job.is_certain("train.strategy") == is_certain


def test_kohyas_dataset_config_wins_over_its_flags():
    write("birds.toml", "[general]\nresolution = 640\n[[datasets]]\nbatch_size = 3")
    ctx = launched(f"{KOHYA} --train_batch_size 1 --dataset_config birds.toml")
    check(ctx.job, {"train.batch_size": 3, "model.input_shape": (3, 640, 640)})
    assert fix(ctx, {"train.batch_size": 1}) == "# set datasets.0.batch_size to 1 in birds.toml"
    assert not launched(f"{KOHYA} --dataset_config absent.toml").job.is_certain("train.batch_size")


def invoked(**fields):
    return context_for(read_invocation(Invocation(program="train.py", **fields), Scope()))


def test_the_scripts_defaults_lie_under_the_config_and_the_config_under_the_flags():
    write("run.yaml", "batch_size: 4\nepochs: 2")
    defaults = {"per_gpu_batch_size": 1, "epochs": 1, "num-workers": 3}
    job = invoked(configs=("run.yaml",), flags={"epochs": ["9"]}, defaults=defaults).job
    check(job, {"train.batch_size": 4, "train.epochs": 9, "loader.num_workers": 3})


def test_a_switch_of_the_script_is_turned_on_without_a_value():
    ctx = invoked(defaults={"grad-checkpointing": False})
    assert fix(ctx, {"train.activation_checkpointing": True}) == "--grad-checkpointing"


def test_the_trainer_that_a_script_builds_names_the_dialect_and_the_objective():
    job = invoked(trainer="trl.KTOTrainer", defaults={"per_device_train_batch_size": 2, "max_length": "$length"}).job
    check(job, {"train.objective": "kto", "train.batch_size": 2, "train.seq_len": None})
    assert said(job) == ""


def test_a_trainers_arguments_are_found_in_a_section_and_under_the_users_own_names():
    write("run.yaml", "fit: {per_device_train_batch_size: 2, bf16: true}\ndata: {seq_len: 300}\naccum_steps: 5")
    unknown = {"max_length": "$length", "gradient_accumulation_steps": "$steps"}
    ctx = invoked(trainer="trl.SFTTrainer", configs=("run.yaml",), defaults=unknown)
    check(ctx.job, {"train.batch_size": 2, "train.autocast": True, "train.seq_len": 300, "train.grad_accum": 5})
    assert fix(ctx, {"train.batch_size": 1}) == "fit:\n  per_device_train_batch_size: 1"


@pytest.mark.parametrize(
    "flags", [SDXL, "--model a/b --dataset c --train_type full", "--num_attention_heads 8 --seq_length 99"]
)
def test_a_script_that_borrows_a_frameworks_flags_may_have_other_defaults(flags):
    job = launched(f"torchrun mine.py {flags}").job
    assert not any(map(job.is_certain, ("train.precision", "train.strategy", "train.activation_checkpointing")))


def test_a_config_is_laid_over_the_projects_file_of_defaults():
    write("configs/default.yaml", "fit: {batch_size: 1, num_workers: 7}")
    write("configs/runs/big.yaml", "fit: {batch_size: 4}")
    write("configs/runs/other.yaml", "fit: {batch_size: 4, lr: 1}")
    check(invoked(configs=("configs/runs/big.yaml",)).job, {"train.batch_size": 4, "loader.num_workers": 7})
    assert invoked(configs=("configs/runs/other.yaml",)).job.loader.num_workers == 0


def test_a_reference_to_a_variable_reads_the_jobs_environment(monkeypatch):
    monkeypatch.setenv("BATCH", "99")
    write("run.yaml", "batch_size: ${oc.env:BATCH,2}")
    assert launched("BATCH=6 python train.py --config run.yaml").job.train.batch_size == 6
    assert launched("python train.py --config run.yaml").job.train.batch_size == 2


@pytest.mark.parametrize(("version", "loss"), [("1.6.0", "plain"), ("1.7.0", "fused")])
def test_trls_loss_follows_its_installed_release(version, loss):
    assert launched(f"trl sft {TRL}", {"packages": {"trl": version}}).job.train.loss == loss


GENERATES_TOO = """
from dataclasses import dataclass
from transformers import HfArgumentParser, TrainingArguments

@dataclass
class Own:
    model_name_or_path: str = ""
    max_length: int = 20
    cutoff_len: int = 256
    data_max_length: int = 512

own, arguments = HfArgumentParser((Own, TrainingArguments)).parse_args_into_dataclasses()
"""


@pytest.mark.parametrize(
    ("flags", "length"),
    [("", 20), ("--cutoff_len 2048", 2048), ("--data_max_length 1024", 1024), ("--max_length 64 --cutoff_len 9", 64)],
)
def test_a_length_that_is_written_outranks_the_scripts_default_of_another_name(flags, length):
    write("tune.py", GENERATES_TOO)
    job = launched(f"python tune.py --model_name_or_path {QWEN} --per_device_train_batch_size 2 {flags}").job
    assert job.train.seq_len == length
