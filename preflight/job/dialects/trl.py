"""transformers' TrainingArguments with a script's own beside them, as TRL and its recipes write them."""

import re

from preflight.job.dialects import guessing, trainer
from preflight.job.dialects.toolkit import unmodelled, words
from preflight.job.dialects.toolkit.draft import Draft, Table

TRL_MAX_LENGTH = 1024

_KEYS: Table = {
    "model.path": ("model_name_or_path", None),
    "train.activation_checkpointing": ("gradient_checkpointing", None),  # on in TRL, off in transformers
}
_LORA: Table = {
    "model.lora_rank": ("lora_r", 16),
    "model.lora_dropout": ("lora_dropout", 0.05),
    "model.lora_targets": ("lora_target_modules", None),
    "model.double_quant": ("use_bnb_nested_quant", False),
}
_SCRIPT_KEYS = (
    *("model.path", "model.method", "model.lora_rank", "train.attention", "train.precision"),
    *("dataset.path", "dataset.cache", "loader.num_workers"),
)
_ADAPTER_WORDS = r"lora|peft|adapter|quant|bit|freeze|frozen|tune_|trainable"


def read(draft: Draft) -> None:
    draft.read_table(_KEYS)
    trainer.read_arguments(draft)
    _read_method(draft)
    _read_length(draft)
    _read_precision(draft)
    draft.read("train.attention", "attn_implementation", convert=trainer.attention)
    draft.spell_as("train.attention", "attn_implementation", trainer.ATTENTION)
    if draft.word("loss_type") == "chunked_nll":
        draft.state("train.loss", "chunked", "loss_type")
    draft.state_if_on("train.loss", "fused", "use_liger_kernel", "use_liger")
    draft.spell_choices("train.loss", {"fused": {"use_liger_kernel": True}})
    if not draft.tree.has("dataloader_num_workers"):
        del draft.settings["loader.num_workers"]  # the script may pass on a key of its own
    guessing.guess(draft, _SCRIPT_KEYS)
    draft.assume("loader.num_workers", 0)
    trainer.read_sharding(draft)
    trainer.upcast_when(draft)
    _read_second_models(draft)


def _read_method(draft: Draft) -> None:
    tree = draft.tree
    if draft.state_if_on("model.method", "lora", "use_peft"):
        draft.state_if_on("model.method", "qlora", "load_in_4bit")
        draft.leave_out(unmodelled.EIGHT_BIT_BASE, draft.switch("load_in_8bit"))
        draft.read_table(_LORA)
    elif draft.switch("use_peft") is False:
        draft.state("model.method", "full", "use_peft")
    elif not any(re.search(_ADAPTER_WORDS, name) for name in tree.names()):
        # Any script can take these arguments, and add adapters in its code. Those of TRL and transformers do not.
        is_stock = tree.has("model_name_or_path") and tree.has(
            "dataset_name", "dataset_mixer", "dataset_mixture", "datasets"
        )
        draft.assume("model.method", "full", origin="framework" if is_stock else "default")
    if tree.syntax != "flag" or tree.has("use_peft", "dataset_name"):  # any other script would refuse TRL's flags
        choices = {"lora": {"use_peft": True}, "qlora": {"use_peft": True, "load_in_4bit": True}}
        draft.spell_choices("model.method", choices)


def _read_length(draft: Draft) -> None:
    prompt, completion = draft.number("max_prompt_length") or 0, draft.number("max_completion_length") or 0
    if draft.tree.first("max_length", "max_seq_length"):
        draft.read_table({"train.seq_len": ("max_length max_seq_length", None)})
    elif completion > 0:
        draft.state("train.seq_len", max(prompt, 0) + completion, "max_completion_length")
        draft.cannot_change("train.seq_len")
    else:
        guessing.guess(draft, ("train.seq_len",))
        if "train.seq_len" not in draft.settings and not draft.tree.has("max_length"):
            draft.assume("train.seq_len", TRL_MAX_LENGTH, "TRL's default", "default")
            draft.spell_as("train.seq_len", "max_length")
    draft.state_if_on("train.padded", True, "packing")


def _read_precision(draft: Draft) -> None:
    """`bf16` turns autocast on. The weights' type is `dtype`; without it, it depends on the script."""
    autocast = draft.first_on("bf16", "fp16")
    name = draft.tree.first("dtype", "torch_dtype")
    written = draft.word(name) if name else ""
    if autocast:
        draft.state("train.autocast", True, autocast)
    if name and written == "auto":  # the checkpoint's own type
        draft.state("train.precision", "bf16-true", name, "guessed")
    elif name and written not in ("", "float32"):
        draft.read("train.precision", name, convert=lambda dtype: words.pure(words.number_type(dtype)))
    elif autocast:
        draft.state("train.precision", words.mixed(autocast), autocast, "stated" if written else "guessed")
    choices = {f"{kind}-mixed": {kind: True} for kind in ("bf16", "fp16")}
    draft.spell_choices("train.precision", {**choices, "bf16-true": {"bf16": True, name or "dtype": "bfloat16"}})


def _read_second_models(draft: Draft) -> None:
    tree = draft.tree
    if tree.has("teacher_model_name_or_path"):
        draft.unmodelled.append(unmodelled.TEACHER)
    elif tree.has("num_generations", "reward_funcs", "use_vllm", "reward_model_path"):
        draft.unmodelled.append(unmodelled.GENERATION)
    elif tree.has("beta", "max_prompt_length", "precompute_ref_log_probs"):
        draft.unmodelled.append(unmodelled.PREFERENCE_PAIRS)
    draft.leave_out(unmodelled.VISION, tree.has("vision_tower", "image_folder", "max_pixels"))
    draft.leave_out(unmodelled.ACTIVATION_OFFLOAD, draft.switch("activation_offloading"))
