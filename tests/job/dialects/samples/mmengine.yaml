model:
  type: ImageClassifier
  backbone: {type: ResNet, depth: 50}
train_dataloader:
  batch_size: 4
  num_workers: 3
  dataset:
    pipeline: [{type: LoadImageFromFile}, {type: RandomResizedCrop, scale: 192}]
optim_wrapper:
  optimizer: {type: SGD, momentum: 0.9}
