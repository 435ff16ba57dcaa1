"""Real torchrun jobs on the CPU, against the host estimate. Run it with `python -m benchmarks.host_memory`."""
