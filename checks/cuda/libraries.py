"""Are the driver's libraries that the job needs present?"""

from collections.abc import Iterator

from preflight import Context, Fix, Result, check

from ..words import listed
from .gpus import variable, why_no_gpus, without_cuda

LIBCUDA = "libcuda.so.1"
CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"

# Wheels bring these along, and load them from folders that the dynamic loader does not know.
_IN_WHEELS = (
    "libcublas",
    "libcudart",
    "libcudnn",
    "libcufft",
    "libcurand",
    "libcuso",
    "libcusp",
    "libnccl",
    "libnvrtc",
)
_DEBIAN_PACKAGES = {"compute": "libnvidia-compute", "graphics": "libnvidia-gl", "video": "libnvidia-decode"}


@check("cuda.libraries")
def libraries_are_present(ctx: Context) -> Iterator[Result]:
    """The driver's libraries that the job needs are present."""
    present = ctx.machine.driver.libraries
    if reason := why_no_gpus(ctx):
        yield Result.skip(reason)
    elif present is None or ctx.machine.driver.problem == "missing":  # its GPUs are those that the job asks for
        yield Result.skip("the driver's libraries are unknown")
    else:
        needed = list(dict.fromkeys([LIBCUDA, *ctx.job.requires.libraries]))
        missing = [name for name in needed if not any(f"{one}.".startswith(f"{name}.") for one in present)]
        yield from [_missing(ctx, name) for name in missing] or [Result.ok(f"found {listed(needed)}")]


def _missing(ctx: Context, name: str) -> Result:
    if not ctx.machine.driver.capability_for(name) and ctx.machine.is_snapshot:
        fix = Fix("check the job on the machine itself")
        return Result.undecided(f"the snapshot does not say whether {name} is there", fix, subject=name)
    summary, fixes = f"{name} is missing", _fixes(ctx, name)
    if name == LIBCUDA:
        if _is_surely_absent(ctx):
            return without_cuda(ctx, summary, fixes, subject=name)
        return Result.warn(summary, fixes, subject=name)
    details = ["a program that loads it at run time often dies with a segfault and no message"]
    if name.startswith(_IN_WHEELS):
        return Result.warn(summary, fixes, details=details, subject=name)
    return Result.fail(summary, fixes, details=details, subject=name, rests_on=["requires.libraries"])


def _is_surely_absent(ctx: Context) -> bool:
    """NVML works, so libcuda may well lie where only torch's own search path leads, as on NixOS."""
    mounted = variable(ctx, CAPABILITIES)
    was_stated = not ctx.is_local and not ctx.machine.is_snapshot
    return was_stated or (mounted is not None and not {"all", "compute"} & {*mounted.split(",")})


def _fixes(ctx: Context, name: str) -> list[Fix]:
    capability, runtime = ctx.machine.driver.capability_for(name), ctx.machine.runtime
    if capability is None:
        return [Fix("install it, or add its folder to LD_LIBRARY_PATH")]
    mounted = [word for word in (variable(ctx, CAPABILITIES) or "").split(",") if word.isalnum()]
    words = ",".join(dict.fromkeys(["compute", "utility", *mounted, capability]))
    paste = f"docker run --gpus all -e {CAPABILITIES}={words} ..."
    if runtime == "kubernetes":
        paste = f'env: [{{name: {CAPABILITIES}, value: "{words}"}}]'
    if runtime in ("docker", "kubernetes"):
        return [Fix("have the container runtime mount it", paste=paste)]
    if ctx.machine.wsl:
        return [Fix("update Windows' NVIDIA driver", paste="export LD_LIBRARY_PATH=/usr/lib/wsl/lib:$LD_LIBRARY_PATH")]
    package = f"; Ubuntu's package is {_DEBIAN_PACKAGES[capability]}-NNN" if capability in _DEBIAN_PACKAGES else ""
    on_host = Fix(f"install the driver's {capability} libraries{package}")
    return [on_host] if runtime == "host" else [Fix("in a container, have it mounted", paste=paste), on_host]
