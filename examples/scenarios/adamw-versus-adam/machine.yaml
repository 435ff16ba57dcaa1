# Assumed: all but the GPUs.
schema: 1
cpus: 24
memory: {total: 170GiB, swap: 0}
shm: {size: 85GiB}
gpus: [{name: NVIDIA A100-SXM4-40GB, memory: 40960MiB, capability: "8.0", count: 2}]
driver: {version: "570.86.15", cuda: "12.8", libraries: [libcuda.so.1]}
python: {version: "3.11"}
torch: {version: "2.8.0", cuda: "12.8", archs: [sm_70, sm_75, sm_80, sm_86, sm_90], nccl: "2.27.3"}
extensions: []
