seed_everything: 7
trainer:
  devices: [2, 3]
  precision: 16
  accumulate_grad_batches: 2
data:
  class_path: birds.Data
  init_args:
    val_params:
      batch_size: 256
    train_params:
      batch_size: 4
      num_workers: 6
