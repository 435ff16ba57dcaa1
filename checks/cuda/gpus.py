"""What the CUDA checks share: when they apply, which GPUs a fault hits, and whether it is certain to end the job."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from preflight import Context, Fix, Gpu, Machine, Result

Numbered = list[tuple[int, Gpu]]  # with the numbers that nvidia-smi shows

MAKERS = {"amd": "AMD", "apple": "Apple", "intel": "Intel"}


class Hit(NamedTuple):
    """The GPUs that have a fault."""

    gpus: Numbered
    is_certain: bool  # a rank lands on one of them; with no job, there is no other GPU


def other_maker(machine: Machine) -> str | None:
    """Return the maker of the machine's GPUs, unless that is NVIDIA."""
    if machine.gpus:
        maker = machine.gpus[0].vendor or machine.accelerator
    elif machine.driver.cards:
        maker = None
    elif machine.platform == "darwin":
        maker = machine.accelerator or "apple"
    else:
        maker = machine.accelerator or {"rocm": "amd", "xpu": "intel"}.get(machine.torch.flavour or "")
    if not maker or maker.lower() == "nvidia":
        return None
    return MAKERS.get(maker.lower(), maker)


def why_no_gpus(ctx: Context) -> str | None:
    """The reason to skip a check that compares something with the job's GPUs."""
    job = ctx.job
    if job.launch.device == "cpu" or (job.is_described and not job.uses_cuda and ctx.machine.visible_gpus):
        return "the job runs on the CPU"
    if maker := other_maker(ctx.machine):
        return f"this is for NVIDIA's GPUs, not {maker}'s; --live tries them"
    if ctx.machine.visible_gpus is None:
        return "the job will run elsewhere" if ctx.runs_elsewhere else "the GPUs are unknown"
    return None if ctx.machine.visible_gpus else "no GPU is visible"


def without_cuda(
    ctx: Context,
    summary: str,
    fixes: Iterable[Fix],
    *,
    details: Iterable[str] = (),
    subject: str | None = None,
    rests_on: Iterable[str] = (),
) -> Result:
    """Report that CUDA cannot start. That fails a job that needs it, and a machine that is checked alone."""
    if ctx.job.is_described and ctx.job.launch.device == "auto":
        return Result.warn(summary, fixes, details=details, subject=subject)
    return Result.fail(summary, fixes, details=details, subject=subject, rests_on=("launch.device", *rests_on))


def visible(ctx: Context) -> Numbered:
    """Return the GPUs that the job can see."""
    return ctx.machine.numbered_gpus


def in_use(ctx: Context) -> Numbered:
    """The GPUs that may get a rank."""
    return visible(ctx)[: ctx.job.launch.nproc] if _ranks_are_placed(ctx) else visible(ctx)


def _ranks_are_placed(ctx: Context) -> bool:
    return ctx.job.is_described and ctx.machine.gpu_order_is_certain


def hit_by(ctx: Context, is_faulty: Callable[[Gpu], object]) -> Hit:
    """Find the job's faulty GPUs, and whether it is sure to use one."""
    gpus = in_use(ctx)
    faulty = [(number, gpu) for number, gpu in gpus if is_faulty(gpu)]
    ranks = ctx.job.launch.nproc if ctx.job.is_certain("launch.nproc") else 1
    if _ranks_are_placed(ctx):
        return Hit(faulty, any(is_faulty(gpu) for _, gpu in gpus[:ranks]))
    if ctx.job.is_described:  # the indices in CUDA_VISIBLE_DEVICES may mean any of the machine's GPUs
        gpus = [*gpus, *_hidden(ctx)]
    return Hit(faulty, bool(faulty) and sum(not is_faulty(gpu) for _, gpu in gpus) < ranks)


def _hidden(ctx: Context) -> Numbered:
    seen = {number for number, _ in visible(ctx)}
    return [(number, gpu) for number, gpu in enumerate(ctx.machine.gpus or ()) if number not in seen]


def leave_out(ctx: Context, faulty: Numbered) -> list[Fix]:
    """The fix that keeps the job off these GPUs, where it has others."""
    numbers = {number for number, _ in faulty}
    others = [str(number) for number, _ in visible(ctx) if number not in numbers]
    if not others:
        return []
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(others)}
    paste = "export " + " ".join(f"{name}={value}" for name, value in variables.items())
    fewer = f", and launch only {len(others)}" if len(others) < ctx.job.launch.nproc else ""
    return [Fix(f"leave out {named(faulty)}{fewer}", paste=paste)]


def named(gpus: Numbered) -> str:
    """`GPU 3`, `GPUs 0, 2`, `GPUs 0-7`"""
    numbers = [number for number, _ in gpus]
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return f"GPUs {numbers[0]}-{numbers[-1]}"
    return f"GPU{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def model(gpu: Gpu) -> str:
    """`RTX 5090`"""
    return (gpu.name or "GPU").removeprefix("NVIDIA ").removeprefix("GeForce ")


def capabilities(gpus: Numbered) -> list[str]:
    """List the GPUs' compute capabilities, oldest first."""
    return sorted({gpu.capability for _, gpu in gpus if gpu.capability}, key=float)


def variable(ctx: Context, name: str) -> str | None:
    """Return a variable as the job will find it."""
    return (ctx.machine.env or {}).get(name)
