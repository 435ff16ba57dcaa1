"""Do the driver and this build of torch work together?"""

from collections.abc import Iterator

from preflight import Context, Fix, Result, check
from preflight.records.units import plural
from preflight.records.versions import release

from .installs import install_torch, name_the_interpreter, pip, reach_the_gpus, update_driver
from .stakes import insists_on_cuda, knows_software, other_maker, stops_cuda, verdict, why_no_gpus
from .targets import driver_cuda

MINORS_ARE_COMPATIBLE = (11,)  # from this CUDA on, a driver runs every toolkit of its own major version

_SEE = Fix("see what the driver says; --live tries the GPUs themselves", paste="nvidia-smi")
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
    driver = ctx.machine.driver
    details = [driver.problem_detail] if driver.problem_detail else []
    if driver.problem == "mismatch":
        details.append("the driver was updated, and the kernel still runs the old one")
        fix = Fix("reboot" + (" the host" if ctx.machine.runtime in ("docker", "kubernetes") else ""))
        is_fatal = stops_cuda(ctx) and not driver.compat
        return verdict(is_fatal)("the driver's library and kernel module differ", fix, details=details)
    if driver.problem in _UNANSWERED:
        in_container = ctx.machine.runtime in ("docker", "kubernetes") and driver.problem != "hung"
        fixes = [_SEE, *[_RESTART_CONTAINER] * in_container]
        return Result.warn(_UNANSWERED[driver.problem], fixes, details=details)
    if driver.problem in ("missing", "unloaded") and driver.cards and ctx.job.resources.gpus is None:
        state = "loaded" if driver.problem == "unloaded" else "installed"
        summary = f"{plural(driver.cards, 'NVIDIA card')}, but no driver is {state}"
        return verdict(insists_on_cuda(ctx))(summary, reach_the_gpus(ctx), details=details)
    return None


def _unfit_torch(ctx: Context, on_gpu: bool) -> Result | None:
    machine, job = ctx.machine, ctx.job
    where = [f"looked at {machine.python.path}"] if machine.python.path else []
    has_gpus = on_gpu and bool(machine.gpus)
    if machine.torch.installed is False:
        imports_it = job.spec.script is not None and "torch" in job.spec.script.imports
        is_fatal = knows_software(ctx) and (imports_it or (on_gpu and insists_on_cuda(ctx)))
        install = install_torch(ctx) if has_gpus else [Fix("install it", paste=f"{pip(ctx)} install torch")]
        summary = "no torch found; name the job's Python with --python"
        if not machine.python.guessed:
            summary = "torch is not installed in the job's environment"
        return verdict(is_fatal)(summary, [*name_the_interpreter(ctx), *install], details=where, subject="torch")
    if not on_gpu or machine.torch.flavour in ("cuda", None) or not (has_gpus or job.launch.device == "cuda"):
        return None
    if not insists_on_cuda(ctx) and machine.visible_gpus == ():
        return None  # cuda.devices has said that there is no GPU, so another torch would change nothing
    build = {"cpu": "CPU-only", "rocm": "ROCm", "xpu": "XPU"}[machine.torch.flavour]
    return verdict(insists_on_cuda(ctx) and knows_software(ctx))(
        f"{_torch(ctx)} is a {build} build, without CUDA",
        [*install_torch(ctx), *name_the_interpreter(ctx)],
        details=where,
        subject="torch",
    )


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
        older = f"the driver is from CUDA {has}: it runs this build, but cannot compile newer PTX"
        return Result.ok(f"{name} runs {_torch(ctx)} (CUDA {needs})", details=[older] if present < wanted else [])
    details = [f"{name} supports CUDA up to {has}, so torch.cuda.is_available() is False"]
    details += ["a forward-compatibility libcuda is on the library path, and may make up for it"] * bool(driver.compat)
    has_wheel = present[:1] >= MINORS_ARE_COMPATIBLE
    return verdict(stops_cuda(ctx) and knows_software(ctx) and not driver.compat)(
        f"torch needs CUDA {needs}; the driver stops at {has}",
        [update_driver(ctx, needs), *(install_torch(ctx) if has_wheel else ()), *name_the_interpreter(ctx)],
        details=details,
    )
