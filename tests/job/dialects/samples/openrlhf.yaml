pretrain: Qwen/Qwen2.5-7B
micro_train_batch_size: 4
train_batch_size: 32
zero_stage: 3
max_len: 1024
