lr: 3e-4
data:
  val:
    batch_size: 256
  batchSize: 4
  workers: 6
  cache: true
solver:
  optimizer: RMSprop
  amp: true
  accum_iter: 2
