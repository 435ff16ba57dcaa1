schema: 1
runtime: kubernetes
cpus: 4
memory: {total: 16GiB, swap: 0, limit: 300MiB}
shm: {size: 64MiB}
gpus: [{name: Tesla T4, memory: 15360MiB, capability: "7.5"}]
driver: {version: "570.86.15", cuda: "12.8", libraries: [libcuda.so.1]}
python: {version: "3.11"}
torch: {version: "2.2.2", cuda: "12.1", archs: [sm_70, sm_75, sm_80, sm_86, sm_90], nccl: "2.19.3"}
extensions: []
