# torchtune on two A100-40GB dies in fused AdamW's step and runs with Adam. Both hold the same state, so
# memory is tight but is not the cause, and a FAIL would be false. Assumed: the 8B model, 512 tokens.
launch: {nproc: 2}
model: {path: meta-llama/Llama-3.1-8B}
train:
  strategy: fsdp
  precision: bf16-true
  batch_size: 3
  seq_len: 512
  activation_checkpointing: true
  loss: chunked
optimizer: {name: adamw, impl: fused}
