"""Do the driver and this build of torch work together?"""

from collections.abc import Iterator

from preflight import Context, Fix, Result, check, plural, release

from .gpus import other_maker, why_no_gpus, without_cuda
from .installs import install_torch, name_the_interpreter, pip, reach_the_gpus, update_driver
from .targets import driver_cuda

MINORS_ARE_COMPATIBLE = (11,)  # from this CUDA on, a driver runs every toolkit of its own major version

_SEE = Fix("see what the driver says; --live tries the GPUs themselves", paste="nvidia-smi")
_KEEP_AWAKE = Fix("turn on persistence mode, so that the GPUs need no waking", paste="sudo nvidia-smi -pm 1")
_RESTART_CONTAINER = Fix("restart the container: it loses its GPUs when the host reloads systemd")
_UNANSWERED = {
    "blocked": "the driver refuses this user",
    "hung": "the driver does not answer",
    "unreadable": "the driver could not be asked",
}


@check("cuda.driver")
def driver_suits_torch(ctx: Context) -> Iterator[Result]:
    """The driver and this build of torch work together."""
    on_gpu = ctx.job.launch.device != "cpu" and not other_maker(ctx.machine)
    problems = [_broken_driver(ctx) if on_gpu else None, _unfit_torch(ctx, on_gpu)]
    if any(problems):
        yield from filter(None, problems)
    elif not on_gpu or ctx.machine.gpus == () or ctx.runs_elsewhere:
        yield Result.skip(why_no_gpus(ctx) or "the job will run elsewhere")
    else:
        yield _compare_versions(ctx)


def _broken_driver(ctx: Context) -> Result | None:
    driver, in_container = ctx.machine.driver, ctx.machine.runtime in ("docker", "kubernetes")
    details = [driver.problem_detail] if driver.problem_detail else []
    if driver.problem == "mismatch":
        summary = "the driver's library and kernel module differ"
        details.append("the driver was updated, and the kernel still runs the old one")
        fixes = [Fix("reboot the host" if in_container else "reboot")]
        if driver.compat:
            return Result.warn(summary, fixes, details=details)
        return without_cuda(ctx, summary, fixes, details=details)
    if driver.problem in _UNANSWERED:
        fixes = [_SEE]
        if driver.problem == "hung":
            fixes.append(_KEEP_AWAKE)
        elif in_container:
            fixes.append(_RESTART_CONTAINER)
        return Result.warn(_UNANSWERED[driver.problem], fixes, details=details)
    if driver.problem in ("missing", "unloaded") and driver.cards and ctx.job.resources.gpus is None:
        state = "loaded" if driver.problem == "unloaded" else "installed"
        summary = f"{plural(driver.cards, 'NVIDIA card')}, but no driver is {state}"
        return _if_it_needs_cuda(ctx, summary, reach_the_gpus(ctx), details)
    return None


def _if_it_needs_cuda(ctx: Context, summary: str, fixes: list[Fix], details: list[str], *rests_on: str) -> Result:
    """Fail a job that asks for CUDA. A machine that is checked alone may well be meant for its CPUs."""
    subject = "torch" if rests_on else None
    if ctx.job.launch.device != "cuda":
        return Result.warn(summary, fixes, details=details, subject=subject)
    return Result.fail(summary, fixes, details=details, subject=subject, rests_on=("launch.device", *rests_on))


def _unfit_torch(ctx: Context, on_gpu: bool) -> Result | None:
    machine, job = ctx.machine, ctx.job
    where = [f"looked at {machine.python.path}"] if machine.python.path else []
    has_gpus = on_gpu and bool(machine.gpus)
    if machine.torch.installed is False:
        return _no_torch(ctx, has_gpus, where)
    if not on_gpu or machine.torch.flavour in ("cuda", None) or not (has_gpus or job.launch.device == "cuda"):
        return None
    if machine.visible_gpus == () and not (job.launch.device == "cuda" and job.is_certain("launch.device")):
        return None  # cuda.devices has said that there is no GPU, so another torch would change nothing
    build = {"cpu": "CPU-only", "rocm": "ROCm", "xpu": "XPU"}[machine.torch.flavour]
    summary = f"{_torch(ctx)} is a {build} build, without CUDA"
    fixes = [*install_torch(ctx), *name_the_interpreter(ctx)]
    if machine.is_imagined and not ctx.runs_elsewhere:  # a laptop's torch is not the one that will meet these cards
        return Result.skip(f"this {summary}; the machine with the GPUs needs another", details=where, subject="torch")
    return _if_it_needs_cuda(ctx, summary, fixes, where, "machine.python")


def _no_torch(ctx: Context, has_gpus: bool, where: list[str]) -> Result:
    install = install_torch(ctx) if has_gpus else [Fix("install it", paste=f"{pip(ctx)} install torch")]
    fixes = [*name_the_interpreter(ctx), *install]
    if ctx.machine.python.guessed:
        summary = "no torch found; name the job's Python with --python"
        if ctx.machine.is_imagined:
            return Result.skip(summary, details=where, subject="torch")
        return Result.undecided(summary, fixes, details=where, subject="torch")
    summary, script = "torch is not installed in the job's environment", ctx.job.script
    if script is not None and "torch" in script.imports:
        return Result.fail(summary, fixes, details=where, subject="torch", rests_on=["machine.python"])
    return _if_it_needs_cuda(ctx, summary, fixes, where, "machine.python")


def _torch(ctx: Context) -> str:
    return f"torch {(ctx.machine.torch.version or '').partition('+')[0]}".strip()


def _compare_versions(ctx: Context) -> Result:
    driver, needs = ctx.machine.driver, ctx.machine.torch.cuda
    has = driver_cuda(driver)
    present, wanted = release(has)[:2], release(needs)[:2]
    if not present or not wanted:
        return Result.skip(f"{'torch' if present else 'the driver'}'s CUDA version is unknown")
    name = f"driver {driver.version}" if driver.version else "the driver"
    if present >= wanted or (present[:1] == wanted[:1] >= MINORS_ARE_COMPATIBLE):
        summary, details = f"{name} runs {_torch(ctx)} (CUDA {needs})", []
        if present < wanted:
            details.append(f"the driver is from CUDA {has}: it runs this build, but cannot compile newer PTX")
        if driver.is_slow:
            summary += f"; it was slow to answer, which `{_KEEP_AWAKE.paste}` cures"
        return Result.ok(summary, details=details)
    summary = f"torch needs CUDA {needs}; the driver stops at {has}"
    details = [f"{name} supports CUDA up to {has}, so torch.cuda.is_available() is False"]
    fixes = [update_driver(ctx, needs)]
    if present[:1] >= MINORS_ARE_COMPATIBLE:  # there are no wheels for an older one
        fixes += install_torch(ctx)
    fixes += name_the_interpreter(ctx)
    if driver.compat:
        details.append("a forward-compatibility libcuda is on the library path, and may make up for it")
        return Result.warn(summary, fixes, details=details)
    return without_cuda(ctx, summary, fixes, details=details, rests_on=["machine.python"])
