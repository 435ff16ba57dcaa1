"""Each well-known message, alone and inside a whole crash."""

import pytest

from tests.explain.logs import GPU_FULL, PEER_GONE, died, first, ids, raised, steps

EXCEPTIONS = {
    "gpu-oom": [
        GPU_FULL,
        "RuntimeError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "torch.distributed.DistBackendError: NCCL error in: a.cpp:1, unhandled cuda error\nncclUnhandledCudaError: "
        "Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
    ],
    "host-oom": [
        "MemoryError",
        "OSError: [Errno 12] Cannot allocate memory",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't allocate memory: you",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array",
        "RuntimeError: DataLoader worker (pid 4161) is killed by signal: Killed. ",
        "RuntimeError: DataLoader worker (pid(s) 12, 13) exited unexpectedly",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
    ],
    "shm": [
        "RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error. It is possible that dataloader's",
        "RuntimeError: unable to write to file </torch_18_3_0>: No space left on device (28)",
        "OSError: [Errno 28] No space left on device: '/dev/shm/cache.npy'",
        "RuntimeError: NCCL error in: a.cpp:1, unhandled system error\nncclSystemError: System call.\nLast error:"
        "\nError while creating shared memory segment /dev/shm/nccl-Ab12Cd (size 9637888)",
    ],
    "disk-full": [
        "OSError: [Errno 28] No space left on device",
        "OSError: [Errno 122] Disk quota exceeded: 'out/model.pt'",
        "RuntimeError: [enforce fail at inline_container.cc:595] . unexpected pos 704 vs 598",
    ],
    "open-files": [
        "OSError: [Errno 24] Too many open files",
        "RuntimeError: received 0 items of ancdata",
        "RuntimeError: unable to open shared memory object </torch_1_2> in read-write mode: Too many open files (24)",
    ],
    "process-limit": ["RuntimeError: can't start new thread"],
    "no-kernel-image": ["torch.AcceleratorError: CUDA error: no kernel image is available for execution on the device"],
    "driver": [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 11040).",
        "RuntimeError: Found no NVIDIA driver on your system.",
        "AssertionError: Torch not compiled with CUDA enabled",
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
        "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
        "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory",
    ],
    "abi": [
        "ImportError: /env/flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationESs",
        "ImportError: libcudart.so.11.0: cannot open shared object file: No such file or directory",
        "ImportError: /lib/libc.so.6: version `GLIBC_2.32' not found (required by /env/ext.so)",
        "RuntimeError: Failed to import a.b because of the following error:\n/env/x.so: undefined symbol: _ZN2at4_ops",
    ],
    "build": ["RuntimeError: Error building extension 'fused_adam'"],
    "fork": [
        "RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must",
        "RuntimeError: CUDA error: initialization error",
    ],
    "device-ordinal": ["RuntimeError: CUDA error: invalid device ordinal"],
    "gpu-fault": ["RuntimeError: CUDA error: uncorrectable ECC error encountered"],
    "gpu-busy": ["RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"],
    "cuda-error": [
        "RuntimeError: CUDA error: device-side assert triggered",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
    ],
    "port-in-use": [
        "RuntimeError: Address already in use",
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address. "
        "port: 29500, useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use",
    ],
    "nccl": [
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, internal error, NCCL version 2.20.5",
        "RuntimeError: NCCL error in: a.cpp:1, invalid usage\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA",
        "RuntimeError: [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)",
        "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error",
    ],
    "rendezvous": [
        "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.",
        "ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK expected,",
    ],
    "peer-lost": [PEER_GONE],
    "terminated": ["KeyboardInterrupt"],
    "segfault": ["RuntimeError: DataLoader worker (pid 9) is killed by signal: Segmentation fault. "],
    "python-error": [
        "KeyError: 'label'",
        "AssertionError",
        "StopIteration",
        "FloatingPointError: 0.5 is not finite",
        "Exception: no",
        "yaml.scanner.ScannerError: mapping values are not allowed here",
        "BadShard: truncated",
        "ModuleNotFoundError: No module named 'einops'",
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x8 and 16x2)",
        "subprocess.CalledProcessError: Command '['git', 'rev-parse']' returned non-zero exit status 128.",
        "EOFError: Ran out of input",
    ],
}

LINES = {
    "host-oom": [
        "Killed",
        " 45%|####5     | 9/20 [00:10<00:12,  1.10s/it]Killed",
        "/var/spool/slurmd/job7/slurm_script: line 28:  8156 Killed                  python3 main.py",
        "[1]+  Killed                  python train.py",
        "zsh: killed     python train.py",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=44.0. Some of the step tasks have been OOM Killed.",
        "srun: error: nid07: tasks 1-3: Out Of Memory",
        "      Reason:       OOMKilled",
        "      Exit Code:    137",
        "command terminated with exit code 137",
        "trainer-1 exited with code 137",
        "4412.batch  OUT_OF_ME+  0:125",
        "[8.1] Memory cgroup out of memory: Killed process 4242 (python) total-vm:9kB",
        "[ERROR] [launch.py:321:sigkill_handler] ['/env/python', '-u', 'train.py'] exits with return code = -9",
        "[rank: 1] Child process with PID 9 terminated with code -9. Forcefully terminating all other processes",
        "mpirun noticed that process rank 3 with PID 0 on node n1 exited on signal 9 (Killed).",
        "subprocess.CalledProcessError: Command '['/env/bin/python', 'a.py']' died with <Signals.SIGKILL: 9>.",
        "subprocess.CalledProcessError: Command '['torchrun', 'a.py']' returned non-zero exit status 247.",
        "torch.multiprocessing.spawn.ProcessExitedException: process 0 terminated with signal SIGKILL",
    ],
    "segfault": [
        "Segmentation fault (core dumped)",
        "Segmentation fault",
        "run.sh: line 3: 77 Segmentation fault      (core dumped) python train.py",
        "Fatal Python error: Segmentation fault",
        "srun: error: n1: task 2: Segmentation fault (core dumped)",
        "[n1:77:0:77] Caught signal 11 (Segmentation fault: address not mapped to object at address 0x8)",
        "Process finished with exit code -1073741819 (0xC0000005)",
        "Process finished with exit code 139 (interrupted by signal 11: SIGSEGV)",
    ],
    "shm": ["Bus error (core dumped)", "ERROR: Unexpected bus error encountered in worker. This might be caused by"],
    "illegal-instruction": ["Illegal instruction (core dumped)"],
    "aborted": ["Aborted (core dumped)"],
    "time-limit": ["slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***"],
    "terminated": [
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T03:04:05 DUE TO PREEMPTION ***",
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-02T03:04:05 ***",
        "WARNING:torch.distributed.elastic:Received Signals.SIGHUP death signal, shutting down workers",
    ],
    "disk-full": ["Message:  The node was low on resource: ephemeral-storage."],
    "driver": ["Failed to initialize NVML: Driver/library version mismatch"],
    "nccl": ["n1:7:7 [0] bootstrap.cc:40 NCCL WARN Bootstrap : no socket interface found"],
    "python-error": [
        "train.py: error: unrecognized arguments: --local-rank=0",
        "train.py: error: the following arguments are required: --data",
        "/env/bin/python: can't open file '/src/tran.py': [Errno 2] No such file or directory",
        "SyntaxError: invalid syntax",
    ],
    "exit-code": ["srun: error: n1: task 0: Exited with exit code 3"],
}

HARMLESS = [
    "UserWarning: tinycudann was built for lower compute capability (70) than the system's (80).",
    "image.py:13: UserWarning: Failed to load image Python extension: image.so: undefined symbol: _ZN3c1017Register",
    "[W socket.cpp:436] The server socket has failed to bind to [::]:29400 (errno: 98 - Address already in use).",
    "[W312 10:00:00.1 socket.cpp:697] [c10d] The client socket has failed to connect to any network address",
    "E tensorflow/stream_executor/cuda/cuda_driver.cc:271] failed call to cuInit: no CUDA-capable device is detected",
    "WARNING: CUDA out of memory in the forward pass",
    "CUDA out of memory, retrying with batch size 8",
    "n1:7:7 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file",
    "Killed 3 stale processes",
    "Terminated 4 episodes",
    "sample: the program ended with a Segmentation fault in the story",
    "run.sh: line 9: 77 Killed                  nvidia-smi -l 5",
    '"OOMKilled": false,',
    "Exit Code:    0",
    "Process finished with exit code 0",
    "val_error: 0.31  MeanSquaredError: 0.02",
    "MeanSquaredError: 0.02",
    "on_error: ValueError",
    raised("AssertionError: can only test a child process").replace("Trace", "Exception ignored in: <f>\nTrace"),
]


def cases(table):
    return [pytest.param(id, text, id=f"{id}-{number}") for id in table for number, text in enumerate(table[id])]


@pytest.mark.parametrize(("id", "exception"), cases(EXCEPTIONS))
def test_an_exception_is_named(id, exception):
    assert ids(steps(), raised(exception)) == [id]
    assert ids(steps(), raised(exception, rank=1), raised(PEER_GONE, rank=0), died(1, 1, closed=[0, 2])) == [id]


@pytest.mark.parametrize(("id", "line"), cases(LINES))
def test_a_line_is_named_and_quoted(id, line):
    cause = first(steps(), line)
    assert (cause.id, cause.quotes[0].number) == (id, 6)
    assert cause.quotes[0].text in line and cause.fixes


@pytest.mark.parametrize(
    ("code", "id"),
    [(-9, "host-oom"), (137, "host-oom"), (-11, "segfault"), (-7, "shm"), (-6, "aborted"), (-15, "terminated"),
     (-4, "illegal-instruction"), (-10, "terminated"), (3221225477, "segfault"), (2, "exit-code"), (255, "exit-code")],
)  # fmt: skip
def test_exit_codes_are_decoded(code, id):
    assert ids(died(code, closed=[1])) == [id]


@pytest.mark.parametrize("line", HARMLESS)
def test_what_is_harmless_is_no_cause(line):
    assert ids(line) == []
    assert ids(line, died(-11)) == ["segfault"]
