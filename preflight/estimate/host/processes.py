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

# The host's side of a CUDA context, with cuBLAS, cuDNN and NCCL. Not measured: a pod with one rank that only
# all-reduces is reported to die under 300 MiB and to run under 700 MiB.
CUDA_LOW_BYTES = 100 * MiB
CUDA_BYTES = 300 * MiB
CUDA_HIGH_BYTES = 1024 * MiB
EAGER_CUDA_HIGH_BYTES = 3072 * MiB  # before torch 1.13 every kernel is loaded at the start

_LAUNCHERS_WITHOUT_TORCH = ("none", "srun", "mpirun")


def build_of(job: Job, machine: Machine) -> Build:
    flavour = machine.torch.flavour
    is_gpu_build = flavour != "cpu" if flavour else job.uses_cuda or machine.torch.cuda is not None
    return CUDA_BUILD if is_gpu_build else CPU_BUILD


def imported(name: str, build: Build) -> Term:
    """A process that has imported torch and the script's libraries."""
    return Term.of(name, "overhead", Range.around(build.imported, IMPORT_LOW, LIBRARIES_HIGH))


def process_terms(job: Job, machine: Machine) -> list[Term]:
    build, ranks = build_of(job, machine), job.launch.nproc
    rank = Term.of(
        names.RANKS, "overhead", Range(build.imported * IMPORT_LOW, build.trained, build.trained * LIBRARIES_HIGH)
    )
    if job.launch.start_method == "fork":  # the imports stay in the parent, and are shared until they are touched
        rank = rank._replace(low=0, expected=build.trained - build.imported + build.forked_worker)
    terms = [*_launcher(job, build), times(rank, ranks, "rank")]
    if job.uses_cuda:
        high = EAGER_CUDA_HIGH_BYTES if () < release(machine.torch.version) < (1, 13) else CUDA_HIGH_BYTES
        terms.append(times(Term(names.CUDA_RUNTIME, CUDA_LOW_BYTES, CUDA_BYTES, high, kind="overhead"), ranks, "rank"))
    return terms


def _launcher(job: Job, build: Build) -> list[Term]:
    if job.launch.start_method != "exec":  # the script itself starts the ranks
        return [imported(names.LAUNCHER, build)]
    if job.launch.launcher in _LAUNCHERS_WITHOUT_TORCH:
        return []
    return [
        Term.of(
            names.LAUNCHER,
            "overhead",
            Range.around(build.imported, IMPORT_LOW if job.launch.launcher else 0, AGENT_HIGH),
        )
    ]
