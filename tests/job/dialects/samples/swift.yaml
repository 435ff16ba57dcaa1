model: Qwen/Qwen2.5-7B
dataset: birds.jsonl
tuner_type: full
torch_dtype: bfloat16
max_length: 2048
per_device_train_batch_size: 4
