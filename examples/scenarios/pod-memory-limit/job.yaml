# Three forked one-rank pods that only all-reduce a number are killed at every restart under a limit of
# 300Mi. At 700Mi they run, still with fork.
launch: {nnodes: 3, start_method: fork, master_addr: torch-ddp-0, master_port: 29200}
