# Assumed: the container lacks the OptiX driver library.
schema: 1
runtime: docker
cpus: 36
memory: {total: 256GiB, swap: 0}
shm: {size: 16GiB}
gpus: [{name: NVIDIA A100-SXM4-40GB, memory: 40960MiB, capability: "8.0", count: 3}]
driver: {version: "570.86.15", cuda: "12.8", libraries: [libcuda.so.1]}
python: {version: "3.8"}
torch: {version: "1.12.0", cuda: "11.3", archs: [sm_60, sm_70, sm_75, sm_80, sm_86], nccl: "2.10.3"}
extensions: [{name: tinycudann, archs: [sm_70, compute_70]}]
