# Assumed: a 32 GiB Windows host with WSL's defaults.
schema: 1
runtime: wsl
cpus: 16
memory: {total: 15.5GiB, available: 14.9GiB, swap: 4GiB}
shm: {size: 7.7GiB}
wsl: {host_memory: 32GiB}
gpus: [{name: NVIDIA RTX A6000, memory: 49140MiB, capability: "8.6"}]
driver: {version: "570.86.15", cuda: "12.8", libraries: [libcuda.so.1]}
python: {version: "3.11"}
torch: {version: "2.8.0", cuda: "12.8", archs: [sm_70, sm_75, sm_80, sm_86, sm_90], nccl: "2.27.3"}
extensions: []
