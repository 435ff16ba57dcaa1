"""The names that people give to settings in configs and flags of their own."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from preflight.inputs import scalars
from preflight.job.dialects.toolkit import data_paths, schedule, words

_WEIGHTS_FILE = r".*\.(pt|pth|ckpt|bin|safetensors|pth\.tar)"
LENGTH_NAMES = (
    "seq_len seq_length sequence_length sequence_len block_size max_seq_len max_seq_length max_sequence_length "
    "context_length model_max_length data_max_length cutoff_len max_length max_len"
)


def _same(written: Any) -> Any:
    return written


def _weights_file(written: Any) -> Any:
    is_file = isinstance(written, str) and re.fullmatch(_WEIGHTS_FILE, written.lower()) and "://" not in written
    return written if is_file else None


def _location(written: Any) -> Any:
    return written if isinstance(written, str) and not re.search("://|:.*=", written) else None


def _model(written: Any) -> Any:
    """A Hub id, a folder or a known name; `my_net` names only a class in the user's code."""
    if not _location(written) or _weights_file(written) or re.search(r"\.(ya?ml|json|py|txt)$", written):
        return None
    if re.search(r"/|^(gpt2|(distil)?bert-|roberta-|t5-)|[-_]\d{1,4}b\b", written.lower()):
        return written
    return words.known_model(written)


def _architecture(written: Any) -> Any:
    """`resnet50`, also as the end of `torchvision.models.resnet50`."""
    return words.known_model(written) or words.known_model(str(written).rpartition(".")[2])


def _data(written: Any) -> Any:
    return written if data_paths.is_local_path(written) and not written.endswith("ml") else None


def _cache(written: Any) -> Any:
    word = words.bare(written) if not re.search(r"[/.]", scalars.text(written)) else ""
    aliases = {"memory": "ram", "mem": "ram", "cpu": "ram", "full": "ram", "cuda": "gpu", "shm": "shared"}
    return (aliases | {"disk": "none"}).get(word, word)


def _when_on(value: Any, otherwise: Any = None) -> Callable[[Any], Any]:
    return lambda written: value if scalars.boolean(written) else otherwise


def _autocast(written: Any) -> Any:
    if words.bare(written) in ("true", "yes", "1", "o1", "o2", "amp", "native"):
        return "fp16-mixed"
    return None if words.bare(written) in ("false", "no", "none", "0", "o0") else words.precision(written)


def _half_precision(written: Any) -> Any:
    return words.precision(written) if words.number_type(written) != "fp32" else None


def _strategy(written: Any) -> Any:
    word = words.bare(written)
    stage = re.search(r"(?:zero|stage)([123])", word)
    return f"zero{stage[1]}" if stage else next((name for name in ("fsdp", "ddp") if word.startswith(name)), None)


def _gpu_ids(written: Any) -> Any:
    return words.device_count(written) if isinstance(written, list) or "," in scalars.text(written) else None


def _attention(written: Any) -> Any:
    return words.bare(written)[:5].replace("flexa", "sdpa")


def _degree(written: Any) -> Any:
    return scalars.integer(written, least=2)


class Convention(NamedTuple):
    """The names under which a job key may stand."""

    key: str
    names: str  # the likeliest first; `data.path` is `path` in a section whose name holds `data`
    convert: Callable[[Any], Any] = _same
    is_telling: bool = False  # the names mean nothing else, so a value that we cannot read is worth a note


# Where a key has several rows, the first that gives a value wins.
CONVENTIONS = (
    Convention(
        "train.batch_size",
        "per_device_train_batch_size per_gpu_train_batch_size train_micro_batch_size_per_gpu micro_batch_size "
        "device_train_microbatch_size batch_size_per_gpu batch_size_per_device per_device_batch_size "
        "per_gpu_batch_size local_batch_size samples_per_gpu imgs_per_gpu train_batch_size batch_size_train "
        "batch_size_training batch_size",
        is_telling=True,
    ),
    Convention("train.batch_size", "train_bs train_batch bs bsz batch batch.size"),
    Convention(
        "train.global_batch_size",
        "global_batch_size global_train_batch_size total_batch_size effective_batch_size ims_per_batch",
    ),
    Convention(
        "train.grad_accum",
        "gradient_accumulation_steps accumulate_grad_batches grad_accum_steps grad_accumulation_steps grad_accum "
        "gradient_accumulation accumulation_steps accum_steps accum_iter accum_grad accum_freq grad_acc_steps "
        "gradient_accumulate_every update_freq grad_accumulation_factor",
        lambda written: scalars.integer(written) or 1,
    ),
    Convention("train.seq_len", LENGTH_NAMES),
    Convention("train.epochs", "epochs num_epochs max_epochs n_epochs num_train_epochs"),
    Convention(
        "train.steps",
        "max_steps max_train_steps num_train_steps num_training_steps train_steps max_iters train_iters total_iters",
        schedule.step_count,
    ),
    Convention("train.save_every", "save_steps checkpointing_steps save_every_n_steps", schedule.step_count),
    Convention(
        "train.keep_checkpoints",
        "save_total_limit checkpoints_total_limit keep_checkpoints max_checkpoints max_to_keep keep_last_n keep_last",
    ),
    Convention("train.precision", "precision", words.precision),
    Convention("train.precision", "bf16 use_bf16 bfloat16 bf16.enabled", _when_on("bf16-mixed")),
    Convention("train.precision", "amp_dtype autocast_dtype amp.dtype", _half_precision),
    Convention(
        "train.precision",
        "mixed_precision use_mixed_precision amp use_amp enable_amp amp_enable amp.enabled amp.enable autocast "
        "fp16 use_fp16 fp16_run fp16.enabled amp_opt_level",
        _autocast,
    ),
    Convention("train.precision", "torch_dtype model.dtype", words.pure_type),
    Convention("train.precision", "train.dtype system.dtype .dtype mixed_precision.param_dtype", _half_precision),
    Convention(
        "train.activation_checkpointing",
        "gradient_checkpointing activation_checkpointing grad_checkpointing use_gradient_checkpointing "
        "enable_gradient_checkpointing enable_activation_checkpointing checkpoint_activations grad_checkpoint "
        "grad_ckpt use_checkpoint",
    ),
    Convention("train.strategy", "strategy distributed_strategy parallel_strategy deepspeed", _strategy),
    Convention("train.strategy", "zero_stage zero_optimization.stage", lambda written: _strategy(f"zero{written}")),
    Convention("train.tensor_parallel", "tensor_parallel_size tensor_model_parallel_size tp_size", _degree),
    Convention("train.pipeline_parallel", "pipeline_parallel_size pipeline_model_parallel_size pp_size", _degree),
    Convention("train.context_parallel", "context_parallel_size cp_size sequence_parallel_size sp_size", _degree),
    Convention("train.ema", "use_ema model_ema ema ema.enabled ema.enable", _when_on(True)),
    Convention("train.eval_batch_size", "eval_batch_size val_batch_size validation_batch_size batch_size_val"),
    Convention("train.strategy", "fsdp use_fsdp enable_fsdp fsdp.enabled", _when_on("fsdp")),
    Convention("train.attention", "attn_implementation attn_impl", _attention),
    Convention("train.attention", "flash_attention flash_attn use_flash_attn use_flash_attention", _when_on("flash")),
    Convention("train.loss", "fused_loss use_liger use_liger_kernel", _when_on("fused")),
    Convention("train.compile", "compile torch_compile use_compile"),
    Convention(
        "train.output_dir",
        "output_dir output_directory out_dir save_dir save_folder default_root_dir work_dir checkpoint_dir ckpt_dir",
        _location,
    ),
    Convention("optimizer.momentum", "optim.momentum solver.momentum train.momentum .momentum"),
    Convention("optimizer.impl", "optim.fused", _when_on("fused")),
    Convention("optimizer.amsgrad", "amsgrad"),
    Convention(
        "model.path",
        "model_name_or_path pretrained_model_name_or_path model.name_or_path base_model model_id model_path "
        "pretrained_model pretrained_model_name pretrained_model_path model_name model model.name pretrained "
        "llm_backbone llm_path llm_name base_model_name_or_path base_model_path",
        _model,
    ),
    Convention(
        "model.path",
        "init_from arch architecture model_arch model_type model.type model._target_ net network net.name net._target_",
        _architecture,
    ),
    Convention("model.device_map", "device_map"),
    Convention(
        "model.checkpoint",
        "pretrained pretrained_checkpoint pretrained_ckpt pretrained_path pretrained_weights pretrained_model "
        "pretrained_model_path init_checkpoint init_ckpt init_from load_from load_checkpoint weights finetune "
        "resume resume_from resume_from_checkpoint resume_path ckpt_path load_path pretrain_network_g",
        _weights_file,
    ),
    Convention("model.method", "qlora use_qlora load_in_4bit use_4bit", _when_on("qlora")),
    Convention("model.method", ".bits quantization_bit", lambda bits: "qlora" if scalars.integer(bits) == 4 else None),
    Convention("model.method", "lora use_lora lora_enable lora.enabled lora.enable use_peft", _when_on("lora", "full")),
    Convention("model.method", "finetuning_type peft_method peft_type peft.type network.type adapter.type"),
    Convention(
        "model.method", "lora_rank lora_r lora.r lora.rank", lambda rank: "lora" if scalars.integer(rank) else None
    ),
    Convention("model.lora_rank", "lora_rank lora_r lora.r lora.rank peft.r"),
    Convention("model.lora_targets", "lora_target_modules target_modules"),
    Convention(
        "dataset.path",
        "train_data_dir train_data_path training_data_path train_dir train_path train_root train_file train_data "
        "data_dir data_path data_root dataroot_gt dataset_dir dataset_path dataset_root data_folder "
        "image_dir img_dir image_folder",
        _location,
    ),
    Convention("dataset.path", "data.root data.path data.dir data.root_dir data.folder", _location),
    Convention("dataset.path", "dataset data", _data),
    Convention("dataset.samples", "train_samples num_train_samples train_num_samples"),
    Convention(
        "dataset.cache",
        "cache_images cache_data cache_dataset cache_in_memory cache_in_ram keep_in_memory load_in_memory "
        "load_into_memory in_memory preload preload_data cache_mode data.use_cache data.cache train.cache .cache",
        _cache,
    ),
    Convention(
        "loader.num_workers",
        "dataloader_num_workers train_num_workers num_workers_per_gpu workers_per_gpu num_workers",
        is_telling=True,
    ),
    Convention(
        "loader.num_workers",
        "num_worker_per_gpu n_workers num_worker dataloader_workers loader_workers data_workers workers",
    ),
    Convention("loader.prefetch_factor", "prefetch_factor dataloader_prefetch_factor"),
    Convention("loader.pin_memory", "pin_memory dataloader_pin_memory pin_mem"),
    Convention("loader.persistent_workers", "persistent_workers dataloader_persistent_workers"),
    Convention("loader.start_method", "multiprocessing_context"),
    Convention(
        "loader.sample_shape", "crop_size gt_size image_size img_size imgsz data.resolution .resolution", words.image
    ),
    Convention(
        "launch.nproc", "nproc_per_node gpus_per_node num_gpus num_gpu n_gpus n_gpu ngpus devices", words.device_count
    ),
    Convention("launch.nproc", "gpus", words.device_count),
    Convention("launch.nproc", "gpu_ids device_ids", _gpu_ids),
    Convention("launch.nnodes", "nnodes num_nodes"),
    Convention("launch.device", "accelerator train.device system.device .device", words.device),
    Convention("launch.backend", "dist_backend ddp_backend dist.backend .backend"),
    Convention("launch.master_port", "master_port"),
)
OPTIMIZER_NAMES = (
    "optimizer optimizer_name optimizer_type optim opt optim.name optim.type optim._target_ optim.class_path "
    "optim.target optim.class opt_class.type"
)
# Where the model is named, it may be only one part of what is trained.
PART_NAMES = (
    "backbone backbone.name backbone.type backbone.arch backbone_name encoder encoder_name encoder.name student.arch"
)
