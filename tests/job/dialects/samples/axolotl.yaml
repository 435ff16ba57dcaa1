base_model: Qwen/Qwen2.5-7B
datasets:
  - path: tales.jsonl
adapter:
lora_r:
sequence_len: 4096
sample_packing: true
micro_batch_size: 4
gradient_accumulation_steps: 2
optimizer: adamw_torch
bf16: auto
deepspeed:
