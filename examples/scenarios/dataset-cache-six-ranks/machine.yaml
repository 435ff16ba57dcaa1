# Assumed: 384 GiB of RAM.
schema: 1
cpus: 96
memory: {total: 384GiB, swap: 0}
shm: {size: 192GiB}
gpus: [{name: NVIDIA A100-SXM4-80GB, memory: 81920MiB, capability: "8.0", count: 8}]
driver: {version: "570.86.15", cuda: "12.8", libraries: [libcuda.so.1]}
python: {version: "3.11"}
torch: {version: "2.8.0", cuda: "12.8", archs: [sm_70, sm_75, sm_80, sm_86, sm_90], nccl: "2.27.3"}
extensions: []
