# A fine-tune as TRL takes it: trl sft --config finetune.yaml
model_name_or_path: Qwen/Qwen2.5-7B
dataset_name: trl-lib/Capybara
output_dir: runs/qwen-sft
dtype: bfloat16
bf16: true
use_peft: true
lora_r: 16
lora_target_modules: all-linear
per_device_train_batch_size: 8
max_length: 2048
packing: true
gradient_checkpointing: false
dataloader_num_workers: 2
