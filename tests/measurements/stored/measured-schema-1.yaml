# Written by `preflight measure`. Sizes are bytes. Check with it: preflight --config THIS_FILE
measured:
  schema: 1
  finished: true
  import_bytes: 151838720
  setup_bytes: 421650432
  rank_bytes: 421075688
  step_bytes: 16565528
  worker_bytes: 46284800
  shm_bytes: 10543104
  batch_bytes: 2097152
  shm_file_bytes: 0
  first_rank_setup_bytes: 0
  first_rank_bytes: 0
  growth_bytes: 0
  object_bytes: 191812752
  samples: 18000
  epoch_samples: 3072
  gpu_allocated: 0
  gpu_reserved: 0
  seen:
    launch.nproc: 6
    launch.nnodes: 1
    launch.launcher: torchrun
    launch.device: auto
    loader.num_workers: 2
    loader.prefetch_factor: 2
    loader.pin_memory: false
    loader.persistent_workers: false
    loader.start_method: fork
    train.batch_size: 128
  given:
    launch.nproc: 6
    launch.nnodes: 1
  command: f0661c6ced84856a
  files:
    ddp.py: ba5a5d7096643b8d
