model: Qwen/Qwen2.5-7B
dataset: birds.jsonl
tensor_model_parallel_size: 2
micro_batch_size: 4
global_batch_size: 32
max_length: 2048
