"""What we run inside, which decides how a fix is worded."""

import os
import shutil

from preflight.machine.system_files import read
from preflight.machine.target import Target

_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_GROUPS = ("/docker/", "/docker-", "/libpod-")
_WSL_MARKS = ("/proc/sys/fs/binfmt_misc/WSLInterop", "/proc/sys/fs/binfmt_misc/WSLInterop-late", "/run/WSL")


def hostname(target: Target) -> str | None:
    """Return the name of the machine, or of the one under `--sysroot`."""
    if name := read(target.path("/proc/sys/kernel/hostname")).strip():
        return name
    if target.sysroot:
        return read(target.path("/etc/hostname")).strip() or None
    import socket

    return socket.gethostname()


def wsl_version(target: Target) -> int | None:
    """Return 1 or 2 under WSL, and None elsewhere."""
    kernel = read(target.path("/proc/sys/kernel/osrelease")) or read(target.path("/proc/version"))
    if "microsoft-standard" in kernel or "WSL2" in kernel:
        return 2
    if "-Microsoft" in kernel:  # in lower case, it is also in the names of cloud kernels
        return 1
    named = target.is_linux and ("WSL_DISTRO_NAME" in target.environ or "WSL_INTEROP" in target.environ)
    return 2 if named or any(os.path.exists(target.path(mark)) for mark in _WSL_MARKS) else None  # a custom kernel


def probe_runtime(target: Target, is_wsl: bool) -> str:
    """The innermost thing that sets the job's limits."""
    groups = read(target.path("/proc/self/cgroup"))
    if "SLURM_JOB_ID" in target.environ or _in_slurm_cgroup(groups):
        return "slurm"
    if "KUBERNETES_SERVICE_HOST" in target.environ or "kubepods" in groups:
        return "kubernetes"
    marked = any(os.path.exists(target.path(mark)) for mark in _CONTAINER_MARKS)
    if marked or any(group in groups for group in _CONTAINER_GROUPS):
        return "docker"
    return "wsl" if is_wsl else "host"


def is_login_node(target: Target, has_gpus: bool) -> bool:
    """Say whether this machine only hands the job to Slurm.

    After `salloc` the shell has the job's variables, but stays where it was: only a node's daemon sets
    SLURMD_NODENAME. A login node with GPUs of its own is known only by that, and only for a job that goes to Slurm.
    """
    if "SLURMD_NODENAME" in target.environ or _in_slurm_cgroup(read(target.path("/proc/self/cgroup"))):
        return False
    if has_gpus and not ("SLURM_JOB_ID" in target.environ and target.spec.scheduler == "slurm"):
        return False
    return shutil.which("sbatch", path=target.environ.get("PATH", "")) is not None


def _in_slurm_cgroup(groups: str) -> bool:
    return "/slurm" in groups and "/job_" in groups
