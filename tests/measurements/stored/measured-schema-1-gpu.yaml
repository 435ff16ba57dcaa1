# Written by `preflight measure`. Sizes are bytes. Check with it: preflight --config THIS_FILE
measured:
  schema: 1
  finished: true
  steps: 5
  evaluated: false
  saved: false
  import_bytes: 288739328
  setup_bytes: 642883584
  rank_bytes: 375226368
  step_bytes: 0
  worker_bytes: 0
  shm_bytes: 0
  batch_bytes: 0
  shm_file_bytes: 0
  first_rank_setup_bytes: 0
  first_rank_bytes: 0
  other_rank_setup_bytes: 0
  other_rank_bytes: 0
  launcher_bytes: 0
  unfilled_bytes: 0
  first_rank_unfilled_bytes: 0
  growth_bytes: 0
  object_bytes: 0
  samples: 0
  epoch_samples: 0
  gpu_allocated: 52641680896
  gpu_reserved: 69300387840
  gpu_peaks:
  - phase: setup
    line: train.py:11
    batch_size: 65536
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 0
    optimizer: 0
    activations: 267451778
    other: 984158
  - phase: forward
    line: train.py:11
    batch_size: 65536
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 0
    optimizer: 541589568
    activations: 34630273952
    other: 17039360
  - phase: backward
    line: train.py:11
    batch_size: 65536
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 2097184
    optimizer: 541589568
    activations: 51810160000
    other: 17039360
  - phase: optimizer
    line: train.py:12
    batch_size: 65536
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 270794784
    optimizer: 541589568
    activations: 2400
    other: 287834144
  - phase: setup
    line: train.py:11
    batch_size: 25967
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 0
    optimizer: 0
    activations: 105971074
    other: 984158
  - phase: forward
    line: train.py:11
    batch_size: 25967
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 0
    optimizer: 541589568
    activations: 13722499488
    other: 17039360
  - phase: backward
    line: train.py:11
    batch_size: 25967
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 2097184
    optimizer: 541589568
    activations: 20529862016
    other: 17039360
  - phase: optimizer
    line: train.py:12
    batch_size: 25967
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 270794784
    optimizer: 541589568
    activations: 2400
    other: 287834144
  - phase: setup
    line: train.py:11
    batch_size: 25965
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 0
    optimizer: 0
    activations: 105957557
    other: 997675
  - phase: forward
    line: train.py:11
    batch_size: 25965
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 0
    optimizer: 541589568
    activations: 13722499488
    other: 17039360
  - phase: backward
    line: train.py:11
    batch_size: 25965
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 2097184
    optimizer: 541589568
    activations: 20529862016
    other: 17039360
  - phase: optimizer
    line: train.py:12
    batch_size: 25965
    models:
    - name: Sequential
      size: 270794784
      is_trained: true
    gradients: 270794784
    optimizer: 541589568
    activations: 2400
    other: 287834144
  batch_flags:
    '25967': --batch-size 25967
    '25965': --batch-size 25965
  gpu_ran_out_of: 25243418624
  virtual: true
  shapes_vary: false
  seen:
    launch.nproc: 1
    launch.nnodes: 1
    launch.launcher: none
    launch.device: cuda
    train.strategy: ddp
  given:
    train.batch_size: 65536
    optimizer.name: adamw
  command: 29deadf3721681a4
  command_but_batch: ed183d67207df065
  files:
    train.py: ed1a015ac67b0a74
  modules: {}
  libraries:
    dill: 0.4.1
    mpmath: 1.3.0
    numpy: 2.4.6
    nvidia-ml-py: 13.620.70
    setuptools: 84.2.1
    sympy: 1.14.0
    torch: 2.14.1
    tqdm: 4.70.2
    triton: 3.8.0
    typing-extensions: 4.16.0
  card: NVIDIA GeForce RTX 4090
  taken_at: '2026-12-31T09:05:01+00:00'
