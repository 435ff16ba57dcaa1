"""The variables that matter to a training job, from the environment and from NCCL's config files. Never a secret."""

import os
import re
from collections.abc import Mapping, Sequence

from preflight.inputs.secrets import HIDDEN, is_secret
from preflight.machine.system_files import read_bytes
from preflight.machine.target import Target
from preflight.records.host import NcclLine
from preflight.records.units import KiB

MAX_NCCL_FILE_BYTES = 256 * KiB

_PREFIXES = (
    *("CUDA_", "CUBLAS_", "CUDNN_", "TORCH_", "PYTORCH_", "TCNN_"),
    *("NCCL_", "RCCL_", "GLOO_", "FI_EFA_", "UCX_", "OMP_"),
    *("NCLL_", "NCCCL_", "NCCLL_", "NNCL_", "NCLC_", "CNCL_", "NCC_", "NCL_", "NCCL-"),  # slips of the finger
    *("SLURM_MEM_PER_", "SLURM_CPUS_", "SLURM_GPUS"),
)
# Whole names, where the rest of the family holds keys, addresses of people or values that differ in every shell.
_NAMES = (
    *("MASTER_ADDR", "MASTER_PORT", "FI_PROVIDER", "LD_LIBRARY_PATH", "LD_PRELOAD", "BNB_CUDA_VERSION"),
    *("DS_SKIP_CUDA_CHECK", "HF_HOME", "HF_HUB_CACHE"),
    *("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MAX_JOBS", "MALLOC_ARENA_MAX"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"),
    *("NVIDIA_DISABLE_REQUIRE", "NVIDIA_PYTORCH_VERSION", "NVIDIA_TF32_OVERRIDE"),
    *("SLURM_JOB_ID", "SLURM_JOB_CPUS_PER_NODE", "SLURM_JOB_GPUS", "SLURM_JOB_NUM_NODES", "SLURM_NNODES"),
    *("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"),
)


def matters(name: str, value: str) -> bool:
    """Whether a variable is kept. Letter case is ignored, so that `nccl_debug` can be pointed out."""
    name = name.upper()
    if name not in _NAMES and not name.startswith(_PREFIXES):
        return False
    return not is_secret(name, value)


def shown_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Hide the values of all but the variables that matter: any other that a job sets may hold a secret."""
    return {name: value if matters(name, value) else HIDDEN for name, value in variables.items()}


def job_variables(environ: Mapping[str, str], nccl_lines: Sequence[NcclLine]) -> dict[str, str]:
    """NCCL copies its files into the environment, where a name that is already there wins. So do we."""
    variables = {name: value for name, value in environ.items() if matters(name, value)}
    for _, name, value in nccl_lines:
        if name and re.fullmatch(r"NCCL_\w+", name):
            variables.setdefault(name, value or "")
    return dict(sorted(variables.items()))


def read_nccl_files(target: Target) -> tuple[NcclLine, ...]:
    """Read the settings in the user's and the system's NCCL config files."""
    environ = {**target.environ, **(target.spec.value("launch.env") or {})}
    personal = environ.get("NCCL_CONF_FILE") or os.path.join(
        environ.get("HOME") or os.path.expanduser("~"), ".nccl.conf"
    )
    lines = []
    for shown, path in ((personal, personal), ("/etc/nccl.conf", target.path("/etc/nccl.conf"))):
        for line in (read_bytes(path, MAX_NCCL_FILE_BYTES) or b"").decode(errors="replace").split("\n"):
            name, equals, value = line.partition("=")  # NCCL trims nothing, and knows neither quotes nor `export`
            if equals and matters(name.strip("\ufeff \t").removeprefix("export ").strip(), value):
                lines.append(NcclLine(shown, name, value.removesuffix("\r")))
    return tuple(lines)
