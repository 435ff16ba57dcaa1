model: Qwen/Qwen2.5-7B
dist_config:
  name: fsdp2
micro_batch_size: 4
global_batch_size: 64
