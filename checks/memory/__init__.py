"""Does the job fit in RAM, on the GPU and in /dev/shm?"""

from . import host, gpu, shm  # noqa: F401, I001
