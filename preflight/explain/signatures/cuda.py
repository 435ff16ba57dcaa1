"""GPUs, their driver, and code that was built for something else."""

from preflight.explain.signatures.signature import Signature, Weight, check_with
from preflight.records.result import Fix

_DRIVER = check_with("cuda", "compare the driver, the GPUs and this build of torch")
_BLOCKING = Fix("run it again so that the traceback names the right line", paste="export CUDA_LAUNCH_BLOCKING=1")
_NO_FORK = (
    Fix("start processes with spawn", paste='torch.multiprocessing.set_start_method("spawn")'),
    Fix("keep CUDA out of the dataset, and touch it only after the fork"),
)

SIGNS = (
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
        (r"Torch not compiled with CUDA enabled", r"Distributed package doesn't have NCCL built in"),
        (check_with("cuda.driver", "find the build of torch to install"),),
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
            r"ImportError: libcuda\.so",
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
        ),
        (Fix("use another node, and have this one looked at", paste="preflight --select cuda.health"),),
    ),
    Signature(
        "gpu-busy",
        "a GPU is held by another process, or is not usable",
        (r"busy or unavailable",),
        (check_with("cuda", "see what holds it, and its compute mode"),),
    ),
    Signature(
        "abi",
        "an extension was built for another torch, CUDA or system",
        (
            r"undefined symbol: ",
            r"GLIBC(?:XX)?_[\d.]+' not found",
            r"CXXABI_[\d.]+' not found",
            r"operator torchvision::\w+ does not exist",
            r"Couldn't load custom C\+\+ ops",
            r"were compiled with different CUDA",
            r"numpy\.dtype size changed",
            r"numpy\.core\.multiarray failed to import",
            r"Error: lib(?:c10|torch|cu|nccl|nv)[\w.-]*\.so[\d.]*: cannot open shared object file",
        ),
        (
            Fix(
                "build it again against the torch that is installed",
                paste="pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation PACKAGE",
            ),
            check_with("cuda.extensions", "find which extensions do not fit"),
        ),
    ),
    Signature(
        "build",
        "an extension could not be built at launch",
        (
            r"Error building extension",
            r"Unsupported gpu architecture",
            r"CUDA_HOME (?:environment variable is not set|does not exist)",
            r"Ninja is required to load",
            r"mismatches the version that was used to compile",
            r"does not match the version torch was compiled with",
            r"Failed to find C compiler",
            r"ninja: build stopped",
        ),
        (check_with("cuda.jit", "check nvcc and the architectures; the compiler's own error is above this line"),),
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
        (r"CUDA error: (?!$)", r"cuDNN error: "),
        (_BLOCKING, check_with("memory.gpu,cuda", "rule out a full GPU and a mismatched build, which also cause this")),
        "likely",
        Weight.VAGUE,
    ),
)
