"""Running out of something: RAM, GPU memory, /dev/shm, disk, descriptors."""

from preflight.explain.signatures.signature import MEASURE, Signature, Weight, check_with
from preflight.records.result import Fix

REFUSED_RAM = "an allocation of RAM failed"
LESS_RAM = (Fix("launch fewer ranks or DataLoader workers: each holds its own copy"), MEASURE)
LESS_SHM = (Fix("use fewer DataLoader workers; num_workers=0 needs no shared memory"),)
SMALLER_BATCH = Fix("halve the batch size and double gradient accumulation, or turn on activation checkpointing")
_LESS_GPU = (SMALLER_BATCH, check_with("memory.gpu", "find the settings that fit"))

SIGNATURES = (
    Signature(
        "gpu-oom",
        "a GPU ran out of memory",
        (
            r"CUDA out of memory",
            r"torch\.(?:cuda\.)?OutOfMemoryError: ",
            r"HIP out of memory",
            r"XPU out of memory",
            r"MPS backend out of memory",
            r"CUDA error: out of memory",
            r"Cuda failure (?:2 )?'out of memory'",
            r"Triton Error \[CUDA\]: out of memory",
            r"CUDA_ERROR_OUT_OF_MEMORY",
            r"cudaErrorMemoryAllocation",
            r"OutOfMemoryError: Allocation on device",
            r"Failed to CUDA (?:calloc|malloc)",
            r"cuda runtime error \(2\)",
        ),
        _LESS_GPU,
    ),
    Signature(
        "gpu-oom",
        "a CUDA library could not allocate GPU memory",
        (r"_STATUS_ALLOC_FAILED", r"Unable to find a valid cuDNN algorithm"),
        _LESS_GPU,
        "likely",
    ),
    Signature(
        "gpu-oom",
        "the model does not fit on the GPU",
        (
            r"Some modules are dispatched on the CPU or the disk",
            r"No available memory for the cache blocks",
            r"is less than desired GPU memory utilization",
            r"No executable batch size found",
            r"NVML_SUCCESS == r INTERNAL ASSERT FAILED at .{0,80}CUDACachingAllocator",  # as on a MIG slice
        ),
        (Fix("use a smaller or quantized model, or a larger GPU"), _LESS_GPU[1]),
        "likely",
        only_raised=True,
    ),
    Signature(
        "open-files",
        "a process ran out of file descriptors",
        (r"Too many open files", r"received 0 items of ancdata"),
        (
            Fix("raise the limit before the launch", paste='ulimit -n "$(ulimit -Hn)"'),
            Fix("share tensors by name", paste='torch.multiprocessing.set_sharing_strategy("file_system")'),
        ),
    ),
    Signature(
        "shm",
        "/dev/shm ran out of room",
        (
            r"unable to write to file </torch_",
            r"unable to allocate shared memory\(shm\)",
            r"unable to resize file </torch_",
            r"failed to extend /dev/shm",
            r"/dev/shm.{0,120}No space left on device",
            r"No space left on device.{0,12}/dev/shm",
            r"posix_fallocate failed : No space left",
        ),
        LESS_SHM,
    ),
    Signature(
        "shm",
        "/dev/shm ran out of room",
        (
            r"Unexpected bus error encountered in worker",
            r"is killed by signal: Bus error",
            r"workers are out of shared memory",
            r"Error while creating shared memory segment",
        ),
        LESS_SHM,
        "likely",
    ),
    Signature(
        "shm",
        "a segment in /dev/shm could not be opened",
        (r"Error while attaching to shared memory segment", r"unable to open shared memory object"),
        (Fix("let all ranks see one /dev/shm, and set RemoveIPC=no in logind.conf so that nothing empties it"),),
        "likely",
    ),
    Signature(
        "host-oom",
        "the job ran out of RAM, and was killed for it",
        (
            r"oom[-_]kill event",
            r"OOMKilled(?!\"?\s*[:=]\s*[Ff]alse)",
            r"OOM Killed",
            r": Out Of Memory",
            r"OUT_OF_ME(?:MORY(?:\s|\||$)|\+)",
            r"ut of memory: Kill(?:ed)? process \d",
            r"invoked oom-killer",
            r"Exceeded (?:job|step) memory limit",
            r"exceeded memory limit",
            r"The node was low on resource: memory",
            r"killed due to the node running low on memory",
            r"killed by the OOM killer",
            r"TERM_MEMLIMIT",
            r"Killed signal terminated program cc1",
        ),
        LESS_RAM,
    ),
    Signature(
        "host-oom",
        REFUSED_RAM,
        (
            r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
            r"\[Errno 12\] Cannot allocate memory",
            r"Cannot allocate memory \(12\)",
            r"std::bad_alloc(?!: (?:out_of_memory|CUDA))",
            r"ArrayMemoryError",
            r"MemoryError(?<![A-Za-z]MemoryError)(?::|$)",
        ),
        LESS_RAM,
    ),
    Signature(
        "host-oom",
        "Windows ran out of RAM and page file",
        (r"The paging file is too small", r"\[WinError 1455\]", r"os error 1455", r"error code: <1455>"),
        (Fix("let Windows manage the page file's size, on a disk with room"), *LESS_RAM),
    ),
    Signature(
        "host-oom",
        "a DataLoader worker was killed, as when RAM runs out",
        (r"is killed by signal: Killed",),
        LESS_RAM,
        "likely",
    ),
    Signature(
        "host-oom",
        "a worker process vanished, as when RAM runs out",
        (
            r"DataLoader worker \(pid(?:\(s\))? [\d, ]+\) exited unexpectedly",
            r"One of the subprocesses has abruptly died",
            r"The actor died unexpectedly",
            r"process pool was terminated abruptly",
        ),
        (Fix("load with num_workers=0 once, so that an error of the worker's own is shown"), MEASURE),
        "possible",
        Weight.VAGUE,
    ),
    Signature(
        "disk-full",
        "a disk or a quota is full",
        (
            r"No space left on device",
            r"Disk quota exceeded",
            r"Not enough (?:free )?disk space",
            r"The node was low on resource: ephemeral-storage",
            r"ephemeral local storage usage exceeds",
        ),
        (
            Fix("free room, or keep fewer checkpoints; see which disk is full", paste="df -h . ~/.cache /tmp /dev/shm"),
            Fix("move the caches to a larger disk", paste="export HF_HOME=/LARGE/hf TMPDIR=/LARGE/tmp"),
        ),
    ),
    Signature(
        "disk-full",
        "a checkpoint could not be written, as on a full disk",
        (r"PytorchStreamWriter failed writing file", r"unexpected pos \d+ vs \d+"),
        (check_with("system.disk", "compare a checkpoint's size with the room for it"),),
        "likely",
    ),
    Signature(
        "process-limit",
        "no more processes or threads could start",
        (
            r"can't start new thread",
            r"Thread creation failed",
            r"pthread_create failed",
            r"fork: (?:retry: )?Resource temporarily unavailable",
        ),
        (
            Fix("start fewer threads and workers", paste="export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1"),
            check_with("system.limits", "see the limit"),
        ),
        "likely",
    ),
)
