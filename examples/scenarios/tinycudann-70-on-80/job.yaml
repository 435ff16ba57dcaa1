# nvdiffrecmc on three A100s warns that tinycudann was built for sm_70, then segfaults where it starts
# OptiX. The old build is slow but runs through its PTX, so the warning is not the cause.
launch: {nproc: 3}
train: {batch_size: 4}
dataset: {cache: ram, samples: 92, sample_shape: [1080, 1920, 4], dtype: float32}
requires: {extensions: [tinycudann], libraries: [libnvoptix.so.1]}
