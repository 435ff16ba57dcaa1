# DynamiCrafter dies with signal 9 under WSL while it loads weights: the fp32 model and the loaded
# checkpoint take 9.7 GiB each. More memory in .wslconfig cures it.
model: {params: 2609129005, trainable_params: 1487642436, load: copy}
train: {precision: fp16-mixed, batch_size: 1}
