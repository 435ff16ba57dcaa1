"""GPUs, their driver, and kernels that do not run on them."""

from preflight.explain.signatures.signature import Signature, Weight, check_with
from preflight.records.result import Fix

_DRIVER = check_with("cuda", "compare the driver, the GPUs and this build of torch")
_CUDA_BUILD = check_with("cuda.driver", "find the build of torch to install")
_BLOCKING = Fix("run it again so that the traceback names the right line", paste="export CUDA_LAUNCH_BLOCKING=1")
_OTHER_NODE = (Fix("use another node, and have this one looked at", paste="preflight --select cuda.health"),)
_NO_FORK = (
    Fix("start processes with spawn", paste='torch.multiprocessing.set_start_method("spawn")'),
    Fix("keep CUDA out of the dataset, and touch it only after the fork"),
)

SIGNATURES = (
    Signature(
        "no-kernel-image",
        "torch or an extension holds no code for this GPU",
        (
            r"no kernel image is available",
            r"is not compatible with the current PyTorch installation",
            r"CUDA error: invalid device function",
            r"CUDA_ERROR_NO_BINARY_FOR_GPU",
            r"Could not find compatible tinycudann extension",
        ),
        (
            check_with("cuda", "find which one, and the build to install"),
            Fix("build your extensions again on this GPU", paste="unset TORCH_CUDA_ARCH_LIST"),
        ),
    ),
    Signature(
        "no-kernel-image",
        "a package does not support this GPU",
        (
            r"FlashAttention (?:\w+ ){0,3}only supports (?:Ampere|Hopper|Turing)",
            r"Expected is_sm\d\w*(?: \|\| is_sm\w+)* to be true",
            r"too old to be supported by the triton GPU compiler",
            r"Triton only supports devices of CUDA Capability",
            r"is not supported for the current GPU\. Minimum capability",
            r"FATAL: kernel \S+ is for sm\d+-sm\d+, but was built for",
            r"FlashAttention .{0,60}requires (?:A100|Ampere|Hopper)",
            r"no kernel found to launch",
            r"named symbol not found",
            r"cublasLt ran into an error",
        ),
        (
            Fix('do without it, as with attn_implementation="sdpa" or no torch.compile, or use a GPU that it supports'),
            check_with("cuda", "find which packages do not fit this GPU"),
        ),
    ),
    Signature(
        "fork",
        "CUDA was used in a process that was forked",
        (r"Cannot re-initialize CUDA in forked subprocess",),
        _NO_FORK,
    ),
    Signature(
        "fork",
        "CUDA could not start, as in a process that was forked",
        (r"CUDA error: initialization error", r"cuda runtime error \(3\)"),
        _NO_FORK,
        "likely",
    ),
    Signature(
        "device-ordinal",
        "a rank asked for a GPU that is not there",
        (
            r"invalid device ordinal",
            r"AssertionError: Invalid device id",
            r"device >= 0 && device < num_gpus",
            r"but torch\.cuda\.device_count\(\) is \d",
            r"But your machine only has: ",
            r"No slot '\d+' specified on host",
            r"is not available, available devices are",
        ),
        (Fix("launch one rank per visible GPU, and check CUDA_VISIBLE_DEVICES", paste="--nproc-per-node=gpu"),),
    ),
    Signature(
        "driver",
        "the NVIDIA driver is too old for this build",
        (
            r"driver on your system is too old",
            r"driver version is insufficient",
            r"PTX was compiled with an unsupported toolchain",
            r"device kernel image is invalid",
            r"API call is not supported in the installed CUDA driver",
            r"unsatisfied condition: cuda>=",
            r"forward compatibility was attempted on non supported HW",
        ),
        (Fix("upgrade the driver, or install torch for an older CUDA"), _DRIVER),
    ),
    Signature(
        "driver",
        "the driver's library and kernel module differ",
        (r"river/library version mismatch", r"unsupported display driver / cuda driver combination"),
        (Fix("reboot, so that the upgraded driver is loaded; in a container, remove its own libcuda"),),
    ),
    Signature(
        "driver",
        "the NVSwitch fabric is not ready",
        (r"system not yet initialized",),
        (Fix("start the fabric manager of the driver's version", paste="sudo systemctl start nvidia-fabricmanager"),),
    ),
    Signature(
        "driver",
        "this build of torch has no CUDA",
        (r"Torch not compiled with CUDA enabled", r"module 'torch\._C' has no attribute '_cuda_"),
        (_CUDA_BUILD,),
    ),
    Signature(
        "driver",
        "this build of torch has no NCCL",
        (r"Distributed package doesn't have NCCL built",),
        (_CUDA_BUILD, Fix("without NVIDIA GPUs, use gloo", paste='init_process_group("gloo")')),
        frame=r'File "/.*$',  # with any other path it is Windows, where no build has NCCL
    ),
    Signature(
        "driver",
        "CUDA found no usable GPU or driver",
        (
            r"Found no NVIDIA driver",
            r"No CUDA GPUs are available",
            r"no CUDA-capable device is detected",
            r"is only supported with GPUs, no GPUs found",
            r"CUDA driver initialization failed",
            r"CUDA unknown error",
            r"Unexpected error from cudaGetDeviceCount",
            r"Error: lib(?:cuda|nvidia-ml)\.so",
            r"active drivers \(\[\]\)\. There should only be one",
            r"cannot find any torch accelerator",
            r"Unable to proceed, no GPU resources available",
            r"libcuda\.so cannot found",
            r"could not select device driver",
            r"on a CUDA device but torch\.cuda\.is_available\(\) is False",
            r"No supported gpu backend found",
        ),
        (Fix("give the job a GPU: docker run --gpus all, or #SBATCH --gres=gpu:1"), _DRIVER),
    ),
    Signature(
        "driver",
        "OptiX could not load its part of the driver",
        (r"OPTIX_ERROR_(?:LIBRARY_NOT_FOUND|UNSUPPORTED_ABI_VERSION)", r"libnvoptix\.so\.1: cannot open"),
        (Fix("give the container all of the driver", paste="docker run -e NVIDIA_DRIVER_CAPABILITIES=all ..."),),
    ),
    Signature(
        "gpu-fault",
        "a GPU failed",
        (
            r"uncorrectable (?:ECC|NVLink) error",
            r"has fallen off the bus",
            r"GPU is lost",
            r"Unable to determine the device handle for GPU",
            r"NVRM: Xid \S+ (?:48|6[1-4]|74|79|9[45]|119|120|140)\b",  # the other numbers are a program's faults
            r"CUDA_ERROR_(?:ECC|NVLINK)_UNCORRECTABLE",
            r"GPU requires reset",
            r"HW Exception by GPU node",
            r"amdgpu: GPU reset begin",
        ),
        _OTHER_NODE,
    ),
    Signature(
        "gpu-fault",
        "a GPU or its link stopped answering",
        (r"over nvlink or a hardware error", r"the launch timed out and was terminated", r"Memory access fault by GPU"),
        (*_OTHER_NODE, _BLOCKING),
        "likely",
    ),
    Signature(
        "gpu-busy",
        "a GPU is held by another process, or is not usable",
        (r"busy or unavailable",),
        (check_with("cuda", "see what holds it, and its compute mode"),),
    ),
    Signature(
        "cuda-error",
        "a CUDA kernel met an index that is out of range",
        (r"device-side assert triggered", r"thread: \[\d+,\d+,\d+\],? Assertion"),
        (Fix("check labels against the number of classes, and token ids against the embedding"), _BLOCKING),
    ),
    Signature(
        "cuda-error",
        "a CUDA kernel crashed",
        (r"an illegal (?:memory access|instruction) was", r"unspecified launch failure", r"error: misaligned address"),
        (_BLOCKING, Fix("if it is always the same GPU, check it", paste="preflight --select cuda.health")),
    ),
    Signature(
        "cuda-error",
        "a CUDA call failed",
        (r"CUDA error: (?!$)", r"CUDA driver error: ", r"HIP error: ", r"cuDNN error: "),
        (_BLOCKING, check_with("memory.gpu,cuda", "rule out a full GPU and a mismatched build, which also cause this")),
        "likely",
        Weight.VAGUE,
    ),
)
