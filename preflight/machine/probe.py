"""Running every probe at once, each with a time limit. One that stalls or breaks leaves its part unknown."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from preflight.inputs.deadline import Stalled, Task
from preflight.machine.cpus import probe_cpus
from preflight.machine.disks import probe_disks, probe_shm
from preflight.machine.environment import job_variables, read_nccl_files
from preflight.machine.hub import probe_hub
from preflight.machine.limits import probe_limits
from preflight.machine.memory import probe_memory
from preflight.machine.mounts import read_mounts
from preflight.machine.network import probe_network
from preflight.machine.nvidia import probe_nvidia
from preflight.machine.nvidia.child import ANSWER_SECONDS, Survey
from preflight.machine.runtime import hostname, is_login_node, probe_runtime, wsl_version
from preflight.machine.software import probe_software
from preflight.machine.target import Target
from preflight.records.errors import InputError
from preflight.records.gpu import Driver
from preflight.records.host import Limits, Memory, Network, Shm, Wsl
from preflight.records.machine import Machine

T = TypeVar("T")
U = TypeVar("U")

HOST_SECONDS = 6.0
GPU_SECONDS = ANSWER_SECONDS + 9  # the driver's own limits are shorter, and say which call hung
SOFTWARE_SECONDS = 9.0  # a few dozen files, perhaps cold and on NFS


class Probes:
    """Probes that run side by side, and the reasons of those that gave no answer."""

    def __init__(self) -> None:
        self.unread: dict[str, str] = {}

    def start(self, name: str, call: Callable[[], T], unknown: U, seconds: float | None = None) -> Callable[[], T | U]:
        """Starts `call`, and returns the function that waits for its answer."""
        seconds = seconds or HOST_SECONDS
        task, deadline = Task(call), time.monotonic() + seconds

        def answer() -> T | U:
            try:
                return task.result(max(deadline - time.monotonic(), 0))
            except InputError:
                raise
            except Stalled:
                self.unread[name] = f"no answer in {seconds:g} s"
            except Exception as error:
                self.unread[name] = f"{type(error).__name__}: {error}"
            return unknown

        return answer


def probe(target: Target, survey: Survey | None = None, say: Callable[[str], None] = lambda step: None) -> Machine:
    """Read this machine. `survey` is NVML, if it was started early; `say` is told what takes long."""
    probes = Probes()
    nvidia = probes.start("gpus", lambda: probe_nvidia(target, survey=survey), (None, Driver(), None), GPU_SECONDS)
    software = probes.start("python", lambda: probe_software(target), Machine(), SOFTWARE_SECONDS)
    hub = probes.start("hub", lambda: probe_hub(target), None)
    host = _probe_host(target, probes)
    installed = software()
    say("waiting for the GPU driver; `sudo nvidia-smi -pm 1` keeps it awake")
    gpus, driver, accelerator = nvidia()
    if accelerator == "amd":
        from preflight.machine.amd import probe_amd

        gpus = probes.start("gpus", lambda: probe_amd(target), None)()
    has_gpus = gpus != () or bool(accelerator or driver.version)
    login_node = probes.start("slurm", lambda: is_login_node(target, has_gpus), False)()
    return replace(
        host,
        gpus=gpus,
        driver=driver,
        accelerator=accelerator,
        python=installed.python,
        torch=installed.torch,
        packages=installed.packages,
        imports=installed.imports,
        extensions=installed.extensions,
        jit=installed.jit,
        hub=hub(),
        login_node=login_node,
        unread=probes.unread or None,
    )


def probe_host(target: Target) -> Machine:
    """Without the GPUs and the Python environment."""
    probes = Probes()
    return replace(_probe_host(target, probes), unread=probes.unread or None)


def _probe_host(target: Target, probes: Probes) -> Machine:
    def identify() -> tuple[str | None, int | None, str]:
        version = wsl_version(target)
        return hostname(target), version, probe_runtime(target, is_wsl=version is not None)

    identity = probes.start("runtime", identify, (None, None, None))
    mounts = probes.start("mounts", lambda: read_mounts(target), ())()
    name, version, runtime = identity()
    memory = probes.start("memory", lambda: probe_memory(target, mounts), Memory())
    cpus = probes.start("cpus", lambda: probe_cpus(target, mounts), None)
    shm = probes.start("shm", lambda: probe_shm(target, mounts), Shm())
    disks = probes.start("disks", lambda: probe_disks(target, mounts), None)
    limits = probes.start("limits", lambda: probe_limits(target, mounts), Limits())
    network = probes.start("network", lambda: probe_network(target, name or ""), Network())
    nccl_files = probes.start("nccl.conf", lambda: read_nccl_files(target), ())
    wsl = Wsl(version=1) if version == 1 else None
    if version == 2:
        from preflight.machine.wsl import probe_wsl

        unseen = Wsl(version=2, config_unknown="the Windows drive did not answer")
        wsl = probes.start("wsl", lambda: probe_wsl(target, mounts), unseen)()
    nccl_lines = nccl_files()
    return Machine(
        hostname=name,
        platform="linux" if target.is_linux else sys.platform,
        runtime=runtime,
        cpus=cpus(),
        memory=memory(),
        shm=shm(),
        wsl=wsl,
        network=replace(network(), nccl_lines=nccl_lines),
        disks=disks(),
        limits=limits(),
        env=job_variables(target.environ, nccl_lines),
    )
