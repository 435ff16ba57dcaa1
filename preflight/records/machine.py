"""A machine as a value. The field names are the keys of a machine file, and None is always "unknown"."""

from collections.abc import Mapping
from dataclasses import field
from functools import cached_property

from preflight.records.gpu import Driver, Gpu, numbered_visible, order_is_certain, visible
from preflight.records.host import Disk, Limits, Memory, Network, Shm, Wsl
from preflight.records.record import record
from preflight.records.software import Extension, Hub, Imports, Jit, Python, Torch
from preflight.records.spelling import normalized


@record
class Machine:
    """A host that was probed, or one that a file describes."""

    hostname: str | None = None
    taken_at: str | None = None  # snapshots only: what was free or busy then may have changed
    platform: str | None = None  # linux, darwin, win32
    runtime: str | None = None  # docker, kubernetes, slurm, wsl or host: words the fixes
    login_node: bool | None = None  # it hands jobs to Slurm, and runs none itself
    cpus: float | None = None  # the least of affinity and quota
    memory: Memory = field(default_factory=Memory)
    shm: Shm = field(default_factory=Shm)
    accelerator: str | None = None  # amd, apple or intel, where the GPUs are not NVIDIA's
    gpus: tuple[Gpu, ...] | None = None  # in NVML's order; empty means none
    driver: Driver = field(default_factory=Driver)
    python: Python = field(default_factory=Python)
    torch: Torch = field(default_factory=Torch)
    packages: Mapping[str, str] | None = None  # versions by distribution name; a name that it lacks is unknown
    extensions: tuple[Extension, ...] | None = None
    jit: Jit | None = None
    imports: Imports | None = None
    hub: Hub | None = None
    wsl: Wsl | None = None  # None: not WSL
    network: Network = field(default_factory=Network)
    disks: tuple[Disk, ...] | None = None
    limits: Limits = field(default_factory=Limits)
    env: Mapping[str, str] | None = None  # only variables that matter, and never a secret
    unread: Mapping[str, str] | None = None  # probes that stalled or broke, and why

    @cached_property
    def visible_gpus(self) -> tuple[Gpu, ...] | None:
        """The GPUs as the job numbers them, after `CUDA_VISIBLE_DEVICES` and MIG."""
        return None if self.gpus is None else visible(self.gpus, self.env or {})

    @property
    def numbered_gpus(self) -> list[tuple[int, Gpu]]:
        """The visible GPUs, each with the number that `nvidia-smi` gives its card."""
        return numbered_visible(self.gpus or (), self.env or {})

    @cached_property
    def gpu_order_is_certain(self) -> bool:
        """Whether CUDA surely numbers the GPUs as they are listed. Among mixed models it may not."""
        return order_is_certain(self.gpus or (), self.env or {})

    @property
    def is_imagined(self) -> bool:
        """Whether its GPUs come from the table of cards, and not from a driver or a machine file."""
        return bool(self.gpus) and all(gpu.from_table for gpu in self.gpus or ())

    def package_version(self, distribution: str) -> str | None:
        """Return a distribution's installed version, however its name is spelt. None is unknown, and not absent."""
        if distribution == "torch" and self.torch.version:
            return self.torch.version
        return self._versions.get(normalized(distribution)) or None

    @cached_property
    def _versions(self) -> dict[str, str]:
        return {normalized(name): version for name, version in (self.packages or {}).items()}

    @property
    def is_snapshot(self) -> bool:
        """Whether it was probed at another time."""
        return self.taken_at is not None
