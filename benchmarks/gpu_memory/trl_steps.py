"""TRL's own trainers, on made-up text whose samples are all as long as the job says."""

import tempfile

import transformers

COMPLETION_TOKENS = 4  # that GRPO generates; each takes a forward pass


def _classes(objective):
    import trl
    from trl.experimental import gkd, orpo

    module, name = {"orpo": (orpo, "ORPO"), "distill": (gkd, "GKD"), "reward": (trl, "Reward")}.get(
        objective, (trl, objective.upper())
    )
    return getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")


def _tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1, "a": 2, "b": 3, "c": 4}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return tokenizer


def _sample(objective, length):
    prompt, good, bad = "a " * 8, "b " * (length - 9), "c " * (length - 9)
    if objective == "grpo":
        return {"prompt": "a " * (length - COMPLETION_TOKENS)}
    if objective == "kto":
        return {"prompt": prompt, "completion": good, "label": True}
    if objective == "distill":
        return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": good}]}
    return {"prompt": prompt, "chosen": good, "rejected": bad}


def trainer_of(build, job, steps):
    """Make the trainer of the job's objective. `build` makes a model from job keys."""
    import datasets
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # an earlier case's precision

    objective, length = job["train.objective"], job["train.seq_len"]
    frozen = {"train.precision": job["train.precision"]}
    models, options = {}, {"max_length": length}
    if objective in ("dpo", "kto") and job.get("model.method", "full") == "full":
        models = {"ref_model": build(frozen)}
    elif objective == "distill":
        models, options = {"teacher_model": build(frozen)}, options | {"lmbda": 0.0}
    elif objective == "grpo":
        models = {"reward_funcs": lambda completions, **_: [0.0] * len(completions)}
        options = {"max_completion_length": COMPLETION_TOKENS, "num_generations": 2}
    trainer_class, config_class = _classes(objective)
    arguments = config_class(
        output_dir=tempfile.mkdtemp(),
        max_steps=steps,
        per_device_train_batch_size=job["train.batch_size"],
        bf16=job.get("train.autocast", False),
        gradient_checkpointing=job.get("train.activation_checkpointing", False),
        optim="adamw_torch_fused" if job["optimizer.impl"] == "fused" else "adamw_torch",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    samples = datasets.Dataset.from_list([_sample(objective, length)] * 32)
    return trainer_class(build(job), args=arguments, train_dataset=samples, processing_class=_tokenizer(), **models)
