checkpoint_dir: checkpoints/Qwen/Qwen2.5-7B
precision: bf16-true
quantize:
devices: 1
lora_r: 16
lora_key: true
lora_value: false
data:
  class_path: litgpt.data.Alpaca2k
  init_args:
    num_workers: 3
train:
  global_batch_size: 32
  micro_batch_size: 4
  max_seq_length: 512
optimizer:
  class_path: torch.optim.AdamW
