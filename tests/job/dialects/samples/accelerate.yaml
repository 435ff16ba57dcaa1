distributed_type: FSDP
mixed_precision: bf16
num_machines: 2
num_processes: 8
main_process_ip: 10.0.0.1
fsdp_config:
  fsdp_version: 2
  fsdp_offload_params: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_activation_checkpointing: false
