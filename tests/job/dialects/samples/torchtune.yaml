output_dir: runs/tune
model:
  _component_: torchtune.models.qwen2_5.lora_qwen2_5_1_5b_base
  lora_attn_modules: [q_proj, output_proj]
  apply_lora_to_mlp: true
  lora_rank: 32
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  output_dir: ${output_dir}
tokenizer:
  max_seq_len: 1024
dataset:
  packed: true
batch_size: 4
batch_size_val: 64
gradient_accumulation_steps: 2
optimizer:
  _component_: torch.optim.AdamW
  fused: true
loss:
  _component_: torchtune.modules.loss.LinearCrossEntropyLoss
dtype: bf16
