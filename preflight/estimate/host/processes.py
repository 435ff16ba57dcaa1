"""What the launcher and the ranks hold before they have a model or data."""

from typing import NamedTuple

from preflight.estimate import names
from preflight.estimate.terms import times
from preflight.records.estimate import Range, Term
from preflight.records.job import Job
from preflight.records.machine import Machine
from preflight.records.units import MiB
from preflight.records.versions import release


class Build(NamedTuple):
    """Anonymous bytes of a process, measured with Python 3.11 on torch 2.13 (CPU) and 2.14 (CUDA, with no driver)."""

    imported: int  # after `import torch`; also torchrun's agent, and a spawned worker
    trained: int  # after a first step
    forked_worker: int


CPU_BUILD = Build(146 * MiB, 216 * MiB, round(9.3 * MiB))
CUDA_BUILD = Build(281 * MiB, 359 * MiB, 16 * MiB)

IMPORT_LOW = 0.75  # older releases import less
LIBRARIES_HIGH = 2.0  # transformers and peft added 120 MiB, torchvision 87 MiB
AGENT_HIGH = 1.5  # `accelerate launch` and `deepspeed` import more than torchrun

# The host's side of a CUDA context, with cuBLAS and cuDNN. Training ranks on an H100 took 970 MiB in all at the median,
# and 1,682 at most. A pod with one rank that only all-reduces is reported to die under 300 MiB and to run under 700.
CUDA_RUNTIME = Range(100, 610, 1024) * MiB
EAGER_CUDA_RUNTIME = Range(100, 1500, 3072) * MiB  # before torch 1.13 every kernel is loaded at the start
NCCL_RUNTIME = Range(0, 297, 400) * MiB  # measured on the H100, in a group of one rank

_LAUNCHERS_WITHOUT_TORCH = ("none", "srun", "mpirun")


def build_of(job: Job, machine: Machine) -> Build:
    """Return the figures for the build of torch that the job runs with."""
    flavour = machine.torch.flavour
    is_gpu_build = flavour != "cpu" if flavour else job.uses_cuda or machine.torch.cuda is not None
    return CUDA_BUILD if is_gpu_build else CPU_BUILD


def imported(name: str, build: Build) -> Term:
    """Return a process that has imported torch and the script's libraries."""
    return Term.of(name, "overhead", Range.around(build.imported, IMPORT_LOW, LIBRARIES_HIGH))


def process_terms(job: Job, machine: Machine) -> list[Term]:
    """Return the launcher, and the ranks with their libraries."""
    build, ranks = build_of(job, machine), job.launch.nproc
    rank = Range(build.imported * IMPORT_LOW, build.trained, build.trained * LIBRARIES_HIGH)
    if job.launch.start_method == "fork":  # the imports stay in the parent, and are shared until they are touched
        rank = Range(0, build.trained - build.imported + build.forked_worker, rank.high)
    terms = [Term.of(names.RANKS, "overhead", rank)]
    if job.uses_cuda:
        runtime = EAGER_CUDA_RUNTIME if () < release(machine.torch.version) < (1, 13) else CUDA_RUNTIME
        if job.uses_nccl:
            runtime += NCCL_RUNTIME
        terms.append(Term.of(names.CUDA_RUNTIME, "overhead", runtime))
    return [*_launcher(job, build), *(times(term, ranks, "rank") for term in terms)]


def _launcher(job: Job, build: Build) -> list[Term]:
    if job.launch.start_method != "exec":  # the script itself starts the ranks
        return [imported(names.LAUNCHER, build)]
    if job.launch.launcher in _LAUNCHERS_WITHOUT_TORCH:
        return []
    low = IMPORT_LOW if job.launch.launcher else 0
    return [Term.of(names.LAUNCHER, "overhead", Range.around(build.imported, low, AGENT_HIGH))]
