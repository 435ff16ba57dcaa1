"""The messages that we know. Where a line matches several, the first here decides."""

from preflight.explain.signatures import cuda, distributed, exits, hangs, memory, software, training
from preflight.explain.signatures.signature import Weight

_BY_MESSAGE = (
    *memory.SIGNATURES,
    *cuda.SIGNATURES,
    *training.SIGNATURES,
    *software.SIGNATURES,
    *distributed.SIGNATURES,
    *hangs.SIGNATURES,
    exits.CANCELLED,
)
# One that names a reason goes before a general one, such as `cuDNN error`.
SIGNATURES = (*sorted(_BY_MESSAGE, key=lambda signature: signature.weight != Weight.STRONG), *software.BY_FRAME)

# Warnings that are often taken for the cause, and why they are not.
HARMLESS = {
    r"tinycudann was built for lower compute capability": "an older build is slower, but it runs",
    r"Failed to initialize NumPy": "torch runs without NumPy",
    r"Failed to load image Python extension": "only torchvision's own image decoders are lost",
    r"ld: cannot find -l(?:aio|cufile)": "DeepSpeed only tries whether its optional operators would build",
    r"leaked (?:semaphore|shared_memory) objects": "it is printed after a process has ended",
    r"destroy_process_group\(\) was not called": "it is printed as a process ends",
}

# What else a log gives away. The first match of each is kept.
MENTIONS = {
    r"host +: (?!localhost)(\S+)": "host",
    r"srun: error: (\S+): task": "host",
    r" ON (\S+) CANCELLED AT": "host",
    r"optix": "optix",
    r"OptiX": "optix",
    r'File "[^"]+", line \d+ in \S+': "crashing frame",  # faulthandler's, innermost first; Python's own have a comma
    r"slurmstepd": "slurm",
    r"srun: ": "slurm",
    r"slurm_script": "slurm",
    r"\.svc\.cluster\.local": "kubernetes",
    r"Reason: +(?:OOMKilled|Evicted|Error)": "kubernetes",
    r"The node was low on resource": "kubernetes",
    r"/mnt/c/": "wsl",
    r"/usr/lib/wsl/": "wsl",
}
