"""What is known of particular packages: the extensions that they bring, and the GPUs that they support at all."""

from typing import NamedTuple

from preflight import Context, Extension, distribution_of, satisfies

from .gpus import Hit, hit_by

# Packages whose kernels Triton compiles when they are first called.
TRITON_USERS = ("cut_cross_entropy", "fla", "liger_kernel", "mamba_ssm", "unsloth", "vllm")


class Floor(NamedTuple):
    """The oldest GPU that a package's source supports, so that no rebuild helps below it."""

    capability: float
    versions: str = ""  # the releases that this holds for


FLOORS = {
    "flash_attn": Floor(8.0, ">=2"),
    "flash_attn_interface": Floor(8.0),
    **dict.fromkeys(TRITON_USERS, Floor(7.0)),
}


def required_extensions(ctx: Context) -> list[str]:
    """List the top-level names in `requires.extensions`."""
    return list(dict.fromkeys(name.partition(".")[0] for name in ctx.job.requires.extensions))


def extensions_of(ctx: Context, package: str) -> list[Extension]:
    """List the installed extensions that belong to a package."""
    return [extension for extension in ctx.machine.extensions or () if extension.package == package]


def version_of(ctx: Context, package: str) -> str | None:
    """Return a package's version by its import name. A machine file may give it only with the extension."""
    versions = [extension.version for extension in extensions_of(ctx, package)]
    return ctx.machine.package_version(distribution_of(package)) or next(filter(None, versions), None)


def unsupported_gpus(ctx: Context, package: str) -> Hit:
    """Find the job's GPUs that a package does not support, however it is built."""
    floor = FLOORS.get(package)
    if floor is None or satisfies(version_of(ctx, package), floor.versions) is False:
        return Hit([], False)
    return hit_by(ctx, lambda gpu: gpu.capability and float(gpu.capability) < floor.capability)
