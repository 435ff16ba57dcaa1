# PersFormer: six ranks each parse every label into RAM, about 583 kB a frame, and are killed.
# A subset of 48,000 frames trains.
launch: {nproc: 6}
train: {batch_size: 24}
dataset: {cache: ram, samples: 159600, sample_bytes: 583kB}
