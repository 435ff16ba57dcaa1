# train.py trains with these settings, and preflight checks them.
launch:
  device: auto        # GPUs if there are any, else the CPU
  script: train.py
model:
  path: ./vit         # a folder with a config.json
train:
  batch_size: 32
  epochs: 1
  precision: fp32
optimizer:
  name: adamw
dataset:
  cache: ram          # every rank holds its own copy
  samples: 50000
  sample_shape: [3, 32, 32]
  dtype: uint8
loader:
  num_workers: 1
