algorithm: {adv_estimator: grpo}
data: {max_prompt_length: 256, max_response_length: 768}
actor_rollout_ref:
  model: {path: Qwen/Qwen2.5-7B, enable_gradient_checkpointing: false}
  actor: {ppo_mini_batch_size: 32, ppo_micro_batch_size_per_gpu: 4, use_kl_loss: true}
  rollout: {name: vllm, n: 4, gpu_memory_utilization: 0.4}
trainer: {n_gpus_per_node: 4}
