"""What we run inside, which decides how a fix is worded."""

import os
import shutil

from preflight.machine.system_files import read
from preflight.machine.target import Target

_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")
_CONTAINER_GROUPS = ("/docker/", "/docker-", "/libpod-")


def hostname(target: Target) -> str | None:
    """Return the name of the machine, or of the one under `--sysroot`."""
    if name := read(target.path("/proc/sys/kernel/hostname")).strip():
        return name
    if target.sysroot:
        return read(target.path("/etc/hostname")).strip() or None
    import socket

    return socket.gethostname()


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
