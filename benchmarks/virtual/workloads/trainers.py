"""Trains the model in a folder with TRL: trainers.py FOLDER KIND [--hold]

KIND is one of KINDS, or `grpo`. With --hold, preflight's counting of weights is switched off, so that they take RAM.
"""

import sys

import datasets
import torch
import transformers
import trl

ZERO3 = {
    "bf16": {"enabled": True},
    "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
KINDS = {
    "plain": {},
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": True}},
    "zero3": {"deepspeed": ZERO3},
    "zero3-offload": {"deepspeed": ZERO3 | {"zero_optimization": ZERO3["zero_optimization"] | OFFLOAD}},
}

folder, kind, *flags = sys.argv[1:]
if "--hold" in flags:
    counting = next(module for name, module in sys.modules.items() if name.endswith(".weights.counting"))
    counting._handling = lambda func: "run"
    counting.Counting.adopt = lambda self, weight: None

common = {"max_steps": 6, "bf16": True, "gradient_checkpointing": True, "report_to": []}
if kind == "grpo":
    arguments = trl.GRPOConfig("output", per_device_train_batch_size=64, max_completion_length=1024, **common)
    make, rows = trl.GRPOTrainer, [{"prompt": "a b " * 16}] * 1000
    options = {"reward_funcs": lambda completions, **_: [float(len(text)) for text in completions]}
else:
    arguments = trl.SFTConfig("output", per_device_train_batch_size=1, max_length=2048, **KINDS[kind], **common)
    make, rows, options = trl.SFTTrainer, [{"input_ids": [2, 3] * 1024}] * 256, {}
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32 if kind == "plain" else "auto")
trainer = make(model, args=arguments, train_dataset=datasets.Dataset.from_list(rows), **options)
trainer.train()
trainer.save_model()
