defaults:
  - _self_
size: 4
data:
  batch_size: ${size}
trainer:
  _target_: lightning.pytorch.Trainer
  devices: 2
