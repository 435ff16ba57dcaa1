"""transformers' TrainingArguments with a script's own beside them, as TRL and its recipes write them."""

import re
from dataclasses import replace

from preflight.job.dialects import guessing, loading, trainer
from preflight.job.dialects.conventions import LENGTH_NAMES
from preflight.job.dialects.installed import COMPLETION_LENGTH, TrainerReader, follow_installed
from preflight.job.dialects.recognise import imports
from preflight.job.dialects.toolkit import data_paths, objectives, unmodelled, words
from preflight.job.dialects.toolkit.reader import Changes, ConfigReader, Table
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.settings import Origin, Setting
from preflight.records.source import Source
from preflight.records.versions import release

MAX_LENGTH = 1024
PROMPT_LENGTH = 512  # what older releases cut a prompt to; newer ones leave it to the data
GENERATIONS = 8  # of GRPO, in every release
# The first release that is known to take this objective's loss in chunks, and never to hold all the logits.
_NO_LOGITS_SINCE = {"supervised": (1, 7), "dpo": (1, 20), "kto": (1, 20), "grpo": (1, 20)}

_LORA: Table = {
    "model.lora_rank": ("lora_r", 16),
    "model.lora_dropout": ("lora_dropout", 0.05),
    "model.lora_targets": ("lora_target_modules", None),
    "model.saved_modules": ("lora_modules_to_save", None),
    "model.double_quant": ("use_bnb_nested_quant", False),
}
_SCRIPT_KEYS = (
    *("model.path", "model.method", "model.lora_rank", "model.lora_targets", "model.device_map"),
    *("train.attention", "train.precision", "dataset.path", "dataset.cache", "loader.num_workers"),
)
_ADAPTER_WORDS = r"lora|peft|adapter|quant|bit|freeze|frozen|trainable"
_TRL_KEYS = ("use_peft", "dataset_mixer", "dataset_mixture", "packing", "num_generations", "dataset_num_proc", "beta")
_OBJECTIVE_KEYS = {  # only these trainers have them
    "distill": ("teacher_model_name_or_path",),
    "ppo": ("num_ppo_epochs", "sft_model_path"),
    "grpo": ("num_generations", "reward_funcs", "use_vllm", "reward_model_path"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "orpo": ("cpo_alpha", "simpo_gamma"),
    "dpo": ("beta", "max_prompt_length", "precompute_ref_log_probs"),
}
_TUNED_PARTS = {
    "vision": ("tune_mm_vision", True),
    "projector": ("tune_mm_mlp", True),
    "language": ("tune_mm_llm", True),
}


def read(reader: ConfigReader) -> None:
    """Read the arguments of a Trainer, with TRL's defaults where TRL takes them."""
    reader = _with_arguments_on_top(reader)
    tree = reader.tree
    reader = TrainerReader(**vars(reader), top=tree)
    is_command = re.fullmatch(r"trl(\.scripts\.\w+)?|(.*/)?trl/scripts/\w+\.py", tree.call.program) is not None
    is_trl = is_command or tree.call.trainer.startswith("trl.") or imports(tree, "trl")
    if is_trl or tree.has(*_TRL_KEYS):
        reader.assume("train.framework", "trl", "these are TRL's keys", "framework" if is_trl else "guessed")
    # A script may be written for a release of TRL with other defaults, and may pass on values of its own.
    trl_origin: Origin = "framework" if is_command else "default"
    reader.read_table({"model.path": ("model_name_or_path", None)})
    trainer.read_arguments(reader)
    _read_checkpointing(reader, is_trl, trl_origin)
    _read_method(reader, is_command, is_trl)
    _read_objective(reader, is_trl)
    if re.search(r"(\b|_)grpo", objectives.name_of(tree.call).lower()) and is_trl:
        reader.assume("generation.group_size", GENERATIONS, "TRL's default", trl_origin)
    _read_length(reader, trl_origin)
    _read_precision(reader, is_trl, trl_origin)
    _read_step(reader)
    if is_trl and tree.call.trainer != "transformers.Trainer":  # a script may import TRL for another task
        reader.rules.append(_no_logits_in_new_releases)
        loading.read_trl(reader, is_command)
    if imports(tree, "unsloth"):
        loading.read_unsloth(reader)
    data_paths.read_local_data(reader, "dataset_name")
    if not tree.first("dataloader_num_workers"):
        del reader.settings["loader.num_workers"]  # the script may pass on a key of its own
    guessing.guess(reader, _SCRIPT_KEYS)
    _guess_what_the_script_passes_on(reader)
    reader.assume("loader.num_workers", 0)
    if is_command:
        reader.assume_all({"train.attention": "sdpa", "dataset.cache": "none"})
    trainer.read_sharding(reader)
    trainer.upcast_when(reader)
    follow_installed(reader, reader.value("train.framework") == "trl")


def _with_arguments_on_top(reader: ConfigReader) -> ConfigReader:
    """A script that builds the Trainer may keep its arguments in a section, such as `training`."""
    tree, batch = reader.tree, "per_device_train_batch_size"
    nested = next((name for name in tree.entries if name.endswith(f".{batch}")), None)
    if nested is None or tree.has(batch):
        return reader
    section = nested.removesuffix(batch)
    aliases = {name.removeprefix(section): name for name in tree.entries if name.startswith(section)}
    return reader.on(replace(tree, aliases=aliases))


def _guess_what_the_script_passes_on(reader: ConfigReader) -> None:
    """Where the script computes an argument, its value is probably under a name of the user's own."""
    guesses = reader.trial()
    guessing.guess(guesses, reader.unread - reader.settings.keys())
    for key, setting in guesses.settings.items():
        reader.settings.setdefault(key, setting)
    reader.spellings.update(guesses.spellings)


def _read_checkpointing(reader: ConfigReader, is_trl: bool, origin: Origin) -> None:
    trainer.read_checkpointing(reader, default=None)
    if is_trl:
        reader.assume("train.activation_checkpointing", True, "TRL's default", origin)


def _read_method(reader: ConfigReader, is_command: bool, is_trl: bool) -> None:
    tree = reader.tree
    if reader.state_if_on("model.method", "lora", "use_peft"):
        trainer.read_bitsandbytes(reader)
        reader.read_table(_LORA)
        if reader.value("model.method") == "qlora":
            reader.read_table({"model.quant_storage": ("bnb_4bit_quant_storage", "uint8" if is_command else None)})
        reader.assume("model.lora_dtype", "float32", "PEFT's default", "default")
    elif reader.switch("use_peft") is False:
        reader.state("model.method", "full", "use_peft")
    elif is_command:
        reader.assume("model.method", "full")
    elif not any(re.search(_ADAPTER_WORDS, name) for name in tree.names()):
        # Any script can take these arguments, and add adapters in its code. Those of TRL and transformers do not.
        names_data = tree.has("dataset_name", "dataset_mixer", "dataset_mixture", "datasets")
        is_stock = tree.has("model_name_or_path") and names_data and not imports(tree, "peft")
        reader.assume("model.method", "full", origin="framework" if is_stock else "default")
    if tree.is_file or is_trl or tree.has("use_peft", "dataset_name"):  # any other script would refuse TRL's flags
        quantized = {"use_peft": True, "load_in_4bit": True, **reader.turning_off("load_in_8bit")}
        reader.spell_choices("model.method", {"lora": {"use_peft": True}, "qlora": quantized})
    objectives.read_frozen(reader, _TUNED_PARTS, freezes=False)
    reader.state_if_on("model.frozen", ("vision", "language"), "tune_mm_mlp_adapter")
    reader.leave_out(unmodelled.SEPARATE_TOWER, tree.has("vision_tower"))


def _read_objective(reader: ConfigReader, is_trl: bool) -> None:
    tree = reader.tree
    objectives.state_from_command(reader, is_sure=is_trl)
    is_supervised = re.search(r"(\b|_)sft(\b|_)", objectives.name_of(tree.call).lower())
    if "train.objective" not in reader.settings and not is_supervised:
        for objective, names in _OBJECTIVE_KEYS.items():
            if name := next(filter(tree.has, names), None):
                reader.state("train.objective", objective, name, "guessed" if objective == "dpo" else "stated")
                break
    objective = reader.value("train.objective")
    if is_trl and is_supervised:
        reader.spell_as("train.activation_offload", "activation_offloading")
    reader.read("models.teacher", "teacher_model_name_or_path")
    if objective in objectives.GENERATING:
        reader.read("models.reward", "reward_model_path", "reward_model_name_or_path")
        _read_generation(reader)
    if objective == "ppo":
        reader.read("models.critic", "reward_model_path")
    if objective == "grpo" and not tree.has("reward_model_path") and not reader.amount("beta"):
        reader.state("models.reference", "none", "beta", "stated" if tree.first("beta") else "guessed")
    if reader.switch("precompute_ref_log_probs"):  # unless the script hands the trainer a reference model
        reader.state("models.reference", "none", "precompute_ref_log_probs", "guessed")


def _read_generation(reader: ConfigReader) -> None:
    reader.read_table({"generation.group_size": ("num_generations", None)})
    read_vllm(reader, 0.3)
    reader.state_if_on("generation.sleeps", True, "vllm_enable_sleep_mode")
    reader.spell_as("generation.sleeps", "vllm_enable_sleep_mode")
    read_generation_batch(reader)


def read_vllm(reader: ConfigReader, fraction: float, is_default: bool = False) -> None:
    """Read where completions are generated. `fraction` is the framework's default share of the GPU."""
    uses_vllm = reader.switch("use_vllm")
    if uses_vllm is False or not (uses_vllm or is_default or reader.tree.first("vllm_mode")):
        reader.assume("generation.engine", "transformers")
        return
    reader.require("vllm", "use_vllm")
    reader.read_choice("generation.engine", "vllm_mode", {"colocate": "vllm", "server": "server"})
    if host := reader.tree.first("vllm_server_host", "vllm_server_base_url", "vllm_device"):
        reader.assume("generation.engine", "server", f"{host} is given")
    reader.assume("generation.engine", "vllm", "the default of newer releases", "guessed")
    reader.read_table({"generation.memory_fraction": ("vllm_gpu_memory_utilization", fraction)})
    reader.read("generation.tensor_parallel", "vllm_tensor_parallel_size")


def read_generation_batch(reader: ConfigReader) -> None:
    """Read how many sequences a rank generates at once: those of an optimizer step, unless a key says otherwise."""
    whole, steps = reader.count("generation_batch_size"), reader.count("steps_per_generation")
    if whole:
        reader.state("generation.batch_size", whole, "generation_batch_size")
        reader.revise("generation.batch_size", lambda job, _: max(1, whole // job.world_size))
        return
    if steps:
        reader.state("generation.batch_size", steps, "steps_per_generation")
    reader.assume("generation.batch_size", 1)
    reader.revise("generation.batch_size", lambda job, _: (job.train.batch_size or 1) * (steps or job.train.grad_accum))


def _read_length(reader: ConfigReader, origin: Origin) -> None:
    tree = reader.tree
    completion = "max_completion_length max_new_tokens response_length"
    generates = reader.value("train.objective") in objectives.GENERATING
    name = tree.first("max_length", "max_seq_length")
    if name and not tree.has(name) and tree.has(*LENGTH_NAMES.split()):
        guessing.guess(reader, ("train.seq_len",))  # the script's default may be the length of what it generates
    elif name:
        reader.read_table({"train.seq_len": ("max_length max_seq_length", None)})
    elif generates or tree.has("max_completion_length"):
        prompt = reader.count("max_prompt_length") or PROMPT_LENGTH
        objectives.read_lengths(reader, prompt, completion, COMPLETION_LENGTH)
    else:
        guessing.guess(reader, ("train.seq_len",))
    may_be_trl = reader.value("train.framework") == "trl" or not tree.call.program
    if may_be_trl and "train.seq_len" not in reader.settings:
        reader.spell_as("train.seq_len", "max_length")
        if not tree.has("max_length"):  # where it is null, nothing is cut
            reader.assume("train.seq_len", MAX_LENGTH, "TRL's default", origin)
    reader.state_if_on("train.padded", True, "packing")
    if origin == "framework":
        reader.assume("train.padded", False)


def _read_precision(reader: ConfigReader, is_trl: bool, origin: Origin) -> None:
    """`bf16` turns autocast on. The weights' type is `dtype`; without it, it depends on the script."""
    autocast = reader.first_on("bf16", "fp16")
    name = reader.tree.first("dtype", "torch_dtype", "model_init_kwargs.dtype", "model_init_kwargs.torch_dtype")
    written = reader.word(name) if name else ""
    if autocast:
        reader.state("train.autocast", True, autocast)
    elif is_trl and reader.switch("bf16") is None:
        reader.assume("train.autocast", True, "TRL's default", origin)
    if name:
        words.read_dtype(reader, name)
    elif origin == "framework":
        reader.assume("model.dtype", "float32", "TRL's default")
    if name and written == "auto":  # the checkpoint's own type
        reader.state("train.precision", "bf16-true", name, "guessed")
    elif name and written not in ("", "float32"):
        reader.read("train.precision", name, convert=words.pure_type)
    elif autocast:
        is_sure = written or origin == "framework"
        reader.state("train.precision", words.mixed(autocast), autocast, "stated" if is_sure else "guessed")
    elif reader.value("train.autocast"):
        reader.assume("train.precision", "bf16-mixed", "TRL's default", origin)
    _spell_precision(reader, name or ("dtype" if is_trl or reader.tree.is_file else None))


def _spell_precision(reader: ConfigReader, dtype: str | None) -> None:
    """`dtype` is the key for the weights' type, where the script has one."""
    in_fp32 = {dtype: "float32"} if dtype and reader.value("model.dtype") not in (None, "float32") else {}
    choices: dict[str, Changes] = {
        f"{kind}-mixed": {**trainer.autocast_changes(reader, kind), **in_fp32} for kind in ("bf16", "fp16")
    }
    if dtype:
        choices["bf16-true"] = {**trainer.autocast_changes(reader, "bf16"), dtype: "bfloat16"}
    reader.spell_choices("train.precision", choices)


def _read_step(reader: ConfigReader) -> None:
    trainer.read_attention(reader, "attn_implementation")
    if reader.word("loss_type") == "chunked_nll":
        reader.state("train.loss", "fused", "loss_type")
    trainer.read_liger(reader, "use_liger_kernel", "use_liger")
    reader.state_if_on("train.activation_offload", True, "activation_offloading")


def _no_logits_in_new_releases(job: Job, machine: Machine) -> dict[str, Setting]:
    version = machine.package_version("trl")
    first = _NO_LOGITS_SINCE.get(job.train.objective)
    if first is None or release(version) < first:
        return {}
    return {"train.loss": Setting("fused", "default", Source("default", f"the default of TRL {version}"))}
