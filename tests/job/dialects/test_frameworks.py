"""The dialects that are not built on transformers' Trainer."""

import pytest
from PIL import Image

from preflight.fixes.writing import can_apply, spell
from preflight.job.dialects.torchtune import model_name
from tests.job.dialects.support import SAMPLES, check, config, context, job_of, said, write
from tests.support import verdicts


@pytest.mark.parametrize(
    ("sample", "changes", "expected"),
    [
        ("torchtune", {"model.quantize_base": True}, {"model.method": "qlora", "model.kbit_upcast": False}),
        ("torchtune", {"optimizer_in_bwd": True}, {"optimizer.impl": "in-backward"}),
        ("torchtune", {"optimizer._component_": "bitsandbytes.optim.PagedAdamW"}, {"optimizer.name": "paged_adamw"}),
        (
            "torchtune",
            {"tokenizer.max_seq_len": None, "compile.model": True},
            {"train.seq_len": None, "train.compile": True},
        ),
        ("litgpt", {"quantize": "bnb.nf4-dq"}, {"model.method": "qlora", "optimizer.name": "paged_adamw"}),
        (
            "litgpt",
            {"devices": 4},
            {"train.strategy": "fsdp", "train.activation_checkpointing": True, "train.grad_accum": 2},
        ),
        ("lightning", {"trainer.devices": None}, {"launch.nproc": 8}),
        (
            "lightning",
            {"trainer.devices": -1, "trainer.precision": "bf16"},
            {"launch.nproc": 8, "train.precision": "bf16-mixed"},
        ),
        ("lightning", {"trainer.devices": None, "trainer.gpus": "0,"}, {"launch.nproc": 1}),
        ("lightning", {"trainer.strategy": "ddp_fork"}, {"launch.start_method": "fork"}),
        (
            "lightning",
            {"trainer.strategy": "deepspeed_stage_3_offload"},
            {"train.strategy": "zero3", "train.offload": "all"},
        ),
        (
            "lightning",
            {"trainer.strategy": {"class_path": "x.FSDPStrategy", "init_args": {"cpu_offload": True}}},
            {"train.strategy": "fsdp", "train.offload": "all"},
        ),
        ("ldm", {"model.target": "ldm.models.autoencoder.AutoencoderKL"}, {"optimizer.name": "adam"}),
        ("ldm", {"lightning.precision": None}, {"train.precision": "fp32"}),
        ("torchtitan", {"training.dtype": "bfloat16"}, {"train.precision": "bf16-true"}),
        ("torchtitan", {"activation_checkpoint.mode": "none"}, {"train.activation_checkpointing": False}),
        ("torchtitan", {"parallelism.tensor_parallel_degree": 8}, {"train.strategy": "fsdp", "train.grad_accum": 16}),
        ("torchtitan", {"parallelism.data_parallel_shard_degree": 1}, {"train.strategy": "ddp"}),
        ("ultralytics", {"device": 3}, {"launch.nproc": 1, "train.batch_size": 8}),
        ("ultralytics", {"device": "cpu", "cache": "disk"}, {"loader.num_workers": 0, "dataset.cache": "none"}),
        ("ultralytics", {"batch": -1, "amp": False}, {"train.batch_size": None, "train.precision": "fp32"}),
        ("ultralytics", {"workers": 32}, {"loader.num_workers": 8}),
        ("nvdiffrecmc", {"pre_load": False}, {"dataset.cache": "none"}),
        ("nvdiffrecmc", {"ref_mesh": "cow.obj"}, {"dataset.cache": "none", "dataset.path": None}),
    ],
)
def test_keys(sample, changes, expected):
    check(job_of(sample, changes), expected)


@pytest.mark.parametrize(
    ("component", "name"),
    [
        ("qwen2.qwen2_1_5b", "qwen2-1.5b"),
        ("qwen2_5.lora_qwen2_5_7b_instruct", "qwen2.5-7b-instruct"),
        ("llama3_1.qlora_llama3_1_8b", "llama3.1-8b"),
        ("phi3.phi3_mini", "phi3-mini"),
    ],
)
def test_an_underscore_in_a_torchtune_name_may_be_a_decimal_point(component, name):
    assert model_name(f"torchtune.models.{component}") == name


def test_latent_diffusion_takes_the_trainers_arguments_from_the_command():
    check(job_of("ldm", overrides=["gpus=0,1,2", "precision=32"]), {"launch.nproc": 3, "train.precision": "fp32"})


def test_torchtune_prefers_the_downloaded_model():
    write("weights/config.json", {})
    assert job_of("torchtune", {"checkpointer.checkpoint_dir": "weights"}).model.path == "weights"


def test_an_assumed_rank_fails_no_job_that_all_the_gpus_would_hold():
    text = (
        "model: {_component_: my.model}\ndtype: bf16\noptimizer: {_component_: AdamW}\npreflight: {model.params: 30B}"
    )
    path = write("full.yaml", text)
    assert verdicts(context(path).job)["memory.gpu"].status == "warn"
    assert verdicts(context(path, nproc=1).job)["memory.gpu"].status == "fail"


def test_a_key_that_the_command_sets_is_fixed_in_the_command():
    ctx = context(SAMPLES["torchtune"], overrides=["batch_size=16"])
    changes = {"train.batch_size": 8, "optimizer.name": "adamw_8bit"}
    assert spell(changes, ctx.job, ctx.what_if(changes).job).splitlines() == [
        "batch_size=8",
        "optimizer:",
        "  _component_: bitsandbytes.optim.AdamW8bit",
        "# remove optimizer.fused",
    ]


def test_accumulation_is_not_offered_to_an_optimizer_that_steps_in_backward():
    ctx = context(config("torchtune", {"optimizer_in_bwd": True, "gradient_accumulation_steps": 1}))
    assert not can_apply(["train.grad_accum"], ctx.what_if({"train.grad_accum": 2}).job)


def test_litgpt_pretraining_counts_a_model_from_its_dimensions():
    text = "model_config: {n_layer: 2, n_embd: 100, n_head: 4}\n"
    text += "train: {micro_batch_size: 4, global_batch_size: 64}\ndata: TinyStories"
    job = context(write("pretrain.yaml", text)).job
    check(job, {"launch.nproc": 8, "loader.num_workers": 8, "train.compile": True})
    assert job.model.config == {"n_layer": 2, "n_embd": 100, "n_head": 4}


@pytest.mark.parametrize(
    "text",
    [
        "model: {_component_: torchtune.models.llama2.llama2_7b}\nprompt: hello",
        "model_name_or_path: a/b\ntemplate: qwen\nexport_dir: merged",
        "model: {target: ldm.X, params: {channels: 4}}",
        "mode: predict\nimgsz: 640",
        "_target_: my.Printer",
    ],
)
def test_a_frameworks_file_that_does_not_train_says_so(text):
    assert "is not a training config" in said(context(write("other.yaml", text)).job)


def images(folder, count, mode="RGBA"):
    write(f"{folder}/.keep", "")
    for number in range(count):
        Image.new(mode, (40, 30)).save(f"{folder}/{number}.png")


def test_nvdiffrecmc_preloads_the_training_and_test_frames_as_float32():
    for split, count in (("train", 3), ("test", 5)):
        images(f"scene/{split}", count)
        write(f"scene/transforms_{split}.json", {"frames": [{"file_path": f"./{split}/0"}] * count})
    (cache,) = (term for term in context(config("nvdiffrecmc")).estimates.host.terms if "cache" in term.name)
    assert cache.expected == 8 * 40 * 30 * 4 * 4


def test_nvdiffrecmc_preloads_an_llff_scene_twice():
    images("scene/images", 3, "RGB")
    write("scene/poses_bounds.npy", "")
    check(job_of("nvdiffrecmc"), {"dataset.path": "scene/images", "dataset.samples": 6})


def test_nvdiffrecmcs_file_wins_over_its_flags():
    assert job_of("nvdiffrecmc", overrides=["batch=1"]).train.batch_size == 4


def test_nvdiffrec_needs_no_optix():
    write("render/renderutils/ops.py", "")
    assert job_of("nvdiffrecmc").requires.libraries == ()


def test_ultralytics_finds_the_images_that_it_caches():
    images("datasets/birds/images/train", 2)
    write("birds.yaml", "path: birds\ntrain: images/train\nval: images/val\nnames: [gull]")
    assert job_of("ultralytics").dataset.path == "datasets/birds/images/train"
