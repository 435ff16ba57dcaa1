model:
  dtype: bfloat16
  model_config: {hidden_size: 1024, num_hidden_layers: 12, num_attention_heads: 8, vocab_size: 32000}
optimizer: {zero_stage: 1, accumulate_grad_in_fp32: true}
parallelism: {dp: 4, tp: 2, pp: 1}
tokens: {micro_batch_size: 4, sequence_length: 2048}
data_stages:
  - data: {num_loading_workers: 0}
