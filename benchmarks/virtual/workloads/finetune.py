"""Fine-tunes the checkpoint in a folder with Hugging Face's Trainer: finetune.py FOLDER JOB, where JOB is JSON."""

import json
import sys

import torch
import transformers

folder, job = sys.argv[1], json.loads(sys.argv[2])
is_sharded, method = job["train.strategy"] == "fsdp", job["model.method"]
options = {}
if method == "qlora":
    options["quantization_config"] = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=job["model.double_quant"],
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16 if is_sharded else torch.uint8,
    )
if not is_sharded:
    options["device_map"] = "cuda"
arguments = transformers.TrainingArguments(
    "output",
    max_steps=100,
    per_device_train_batch_size=job["train.batch_size"],
    gradient_checkpointing=job["train.activation_checkpointing"],
    bf16=job.get("train.autocast", False) and not is_sharded,
    optim="adamw_torch",
    report_to=[],
    **({"fsdp": True, "fsdp_config": {"version": 1, "use_orig_params": method != "full"}} if is_sharded else {}),
)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_cache=False, **options)
if method != "full":
    import peft

    if job.get("model.kbit_upcast"):
        model = peft.prepare_model_for_kbit_training(model)
    adapters = peft.LoraConfig(
        r=job["model.lora_rank"], target_modules=job["model.lora_targets"], lora_dropout=job["model.lora_dropout"]
    )
    model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=job["model.lora_dtype"] == "float32")
ids = torch.randint(model.config.vocab_size, (job["train.seq_len"],))
transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 1000).train()
