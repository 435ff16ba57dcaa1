"""What a GPU holds besides torch's tensors. Formulas and measurements share these terms."""

from preflight.records.estimate import Range, Term
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.units import GiB, MiB
from preflight.records.versions import release

CONTEXT = "CUDA context"
NCCL = "NCCL"
CUBLAS_WORKSPACE = "cuBLAS workspace"
CUDNN_WORKSPACE = "cuDNN workspace"
SLACK = "allocator slack"

# Measured on an H100: 618 MiB at once, 748 after cuBLAS, 768 after a ResNet step. The bounds are our margin.
HOPPER_CONTEXT = Range(500, 760, 1000) * MiB
# Earlier cards have fewer threads to keep a stack for. The expected sizes are those of an A100, measured by
# Stas Bekman in stas00/ml-engineering: training/performance/README.md.
LAZY_CONTEXT = Range(0.1, 0.47, 0.75) * GiB
EAGER_CONTEXT = Range(0.3, 0.92, 1.78) * GiB
OLD_CONTEXT = Range(0.5, 1.78, 1.78) * GiB  # torch 1.10

LONE_NCCL = Range(0, 562, 700) * MiB  # measured on an H100, in a group of one rank
CONNECTED_NCCL = Range(0.1, 1.45, 2) * GiB  # Stas Bekman's, on two GPUs

# Of the tensors' peak. On an H100 most convolutional networks took none of it at their peak, and an LSTM took 15%.
CUDNN_SHARE = Range(0, 0.01, 0.15)


def context_term(machine: Machine) -> Term:
    """Return the CUDA context with cuBLAS's and cuDNN's kernels, on the first visible card."""
    torch, cuda = release(machine.torch.version), release(machine.torch.cuda)
    capability = _capability(machine)
    size = LAZY_CONTEXT if () < capability < (9,) else HOPPER_CONTEXT
    if not capability:
        size = Range(LAZY_CONTEXT.low, size.expected, size.high)
    # Since torch 1.13 with CUDA 11.7, kernels are loaded when they are first used.
    is_old = () < torch < (1, 13) or () < cuda < (11, 7)
    if () < torch < (1, 11):
        size = OLD_CONTEXT
    elif is_old or (machine.env or {}).get("CUDA_MODULE_LOADING") == "EAGER":
        size = EAGER_CONTEXT
    return Term.of(CONTEXT, "overhead", size)


def nccl_terms(job: Job, has_group: bool = False) -> list[Term]:
    """Return NCCL's buffers. `has_group` says that even a lone rank is known to start a process group."""
    # Where `launch.device: auto` found no GPU, the backend was settled for the CPU.
    if job.launch.backend != "nccl" and job.origin("launch.backend") != "default":
        return []
    if job.world_size > 1:
        return [Term.of(NCCL, "overhead", CONNECTED_NCCL)]
    if has_group or job.train.strategy.startswith("zero"):
        return [Term.of(NCCL, "overhead", LONE_NCCL)]
    if job.launch.launcher not in (None, "none"):
        return [Term.of(NCCL, "overhead", Range.up_to(LONE_NCCL.high))]
    return []


def cublas_workspace_term(machine: Machine) -> Term:
    """Return what torch allocates for cuBLAS in the forward and the backward thread. A measured peak includes it."""
    size = 8.125 * MiB if () < _capability(machine) < (9,) else 32 * MiB
    return Term.of(CUBLAS_WORKSPACE, "overhead", Range.around(2 * size, low=0, high=2))


def cudnn_workspace_term(allocated: float) -> Term:
    """Return what convolutions and recurrent layers borrow beside `allocated` bytes of tensors."""
    return Term.of(CUDNN_WORKSPACE, "overhead", CUDNN_SHARE * allocated)


def _capability(machine: Machine) -> tuple[int, ...]:
    return next((release(gpu.capability) for gpu in machine.visible_gpus or ()), ())
