"""Can extensions be built at launch?"""

import re
import shlex
from collections.abc import Iterator

from preflight import Context, Fix, Result, check
from preflight.records.software import Jit, Lock
from preflight.records.units import plural
from preflight.records.versions import release

from .extensions import required
from .stakes import capabilities, in_use, knows_software, listed, variable, verdict, why_no_gpus
from .targets import Support, number_of, support, targets_of

ARCH_LIST = "TORCH_CUDA_ARCH_LIST"
LOCKS_ARE_ADVISORY = (2, 14, 1)  # from this torch on, a leftover lock file blocks nothing
LONGEST_BUILD_SECONDS = 3600  # a younger lock may belong to a build on another node that shares the folder
KNOWS_BLACKWELL = (2, 6)

# From torch.utils.cpp_extension, in its order: longer names first.
_FAMILIES = {
    "Kepler+Tesla": "3.7", "Kepler": "3.5+PTX", "Maxwell+Tegra": "5.3", "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX", "Volta+Tegra": "7.2", "Volta": "7.0+PTX", "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7", "Ampere": "8.0;8.6+PTX", "Ada": "8.9+PTX", "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0", "Blackwell": "10.0;10.3;12.0;12.1+PTX", "Rubin": "10.7+PTX",
}  # fmt: skip
_FIRST_TOOLKIT = {80: "11.0", 86: "11.1", 89: "11.8", 90: "11.8", 100: "12.8", 103: "12.9", 120: "12.8", 121: "12.9"}
_OLDEST_GPU = {12: 50, 13: 75}  # that each major version of nvcc compiles for
_PACKAGES = {"cc": "gcc", "c++": "g++", "ninja": "ninja-build"}


@check("cuda.jit")
def builds_can_run(ctx: Context) -> Iterator[Result]:
    """Extensions can be built at launch: no stale lock, a suitable nvcc, a valid TORCH_CUDA_ARCH_LIST."""
    jit = ctx.machine.jit or Jit()
    builder = _what_builds(ctx)
    problems = [*_locks(ctx, jit.locks or ()), *_arch_list(ctx), *_missing_tools(ctx, jit, builder)]
    unfit = _unfit_nvcc(ctx, jit.nvcc)
    if unfit and (builder or any(extension.jit for extension in ctx.machine.extensions or ())):
        toolkit = f"the CUDA {ctx.machine.torch.cuda} toolkit" if ctx.machine.torch.cuda else "another toolkit"
        problems.append(Result.warn(unfit, f"install {toolkit}, and point CUDA_HOME at it", subject="nvcc"))
    if problems:
        yield from problems
    elif ctx.machine.jit is None:
        yield Result.skip("the build tools are unknown")
    elif not ctx.machine.torch.cuda:
        yield Result.skip("there is no CUDA build of torch")
    elif jit.nvcc and not unfit:
        yield Result.ok(f"nvcc {jit.nvcc} suits torch, and no build is locked")
    else:
        yield Result.skip("no nvcc suits this torch; we saw nothing that needs it", details=[unfit] if unfit else [])


def _what_builds(ctx: Context) -> str | None:
    """What in the job runs nvcc. A script's own call of `cpp_extension.load` is not seen."""
    if ctx.job.uses_cuda:
        sources = [one.name for one in ctx.machine.extensions or () if one.source_only and one.name in required(ctx)]
        return next(iter(sources), None)
    return None


def _locks(ctx: Context, locks: tuple[Lock, ...]) -> Iterator[Result]:
    if release(ctx.machine.torch.version) >= LOCKS_ARE_ADVISORY:
        return
    for path, age in locks:
        name = (path or "").rpartition("/")[0].rpartition("/")[2] or "an extension"
        is_needed = name in required(ctx) and ctx.job.is_certain("requires.extensions")
        is_stale = (age or 0) > LONGEST_BUILD_SECONDS and not ctx.machine.is_snapshot
        held = "no process here holds it" + ("" if age is None else f", and it is {_age(age)} old")
        yield verdict(is_needed and is_stale and knows_software(ctx))(
            f"a stale lock blocks the build of {name}",
            Fix("delete it, unless another node is building", paste=f"rm {shlex.quote(path)}" if path else ""),
            details=[held, "torch waits for it without a word and without a time limit"],
            subject=name,
        )


def _age(seconds: int) -> str:
    units = ((86400, "day"), (3600, "hour"), (60, "minute"))
    return next((plural(seconds // size, unit) for size, unit in units if seconds >= size), plural(seconds, "second"))


def _arch_list(ctx: Context) -> Iterator[Result]:
    text = variable(ctx, ARCH_LIST)
    if not text or text == "native" or "$" in text or ctx.job.launch.device == "cpu":
        return
    present = capabilities(in_use(ctx))
    paste = f'export {ARCH_LIST}="{";".join(present)}"' if present else f"unset {ARCH_LIST}"
    fix = Fix("build for the GPUs that are there", paste=paste)
    expanded = text.replace(" ", ";")
    for family, archs in _FAMILIES.items():
        expanded = expanded.replace(family, archs)
    items = expanded.split(";")
    invalid = [item for item in items if not re.fullmatch(r"[1-9][0-9]?\.[0-9]a?(\+PTX)?", item)]
    if () < release(ctx.machine.torch.version) < KNOWS_BLACKWELL:
        invalid += [item for item in items if release(item) >= (10,)]
    if invalid:
        yield Result.warn(
            f"torch refuses {invalid[0][:20]!r} in {ARCH_LIST}",
            fix,
            details=[
                f'{ARCH_LIST}={text} ends every build with "Unknown CUDA arch"',
                'it takes items like "8.0;9.0+PTX"',
            ],
            subject=ARCH_LIST,
        )
        return
    targets = targets_of(items) or []
    if lacking := [one for one in present if support(targets, one, None, ctx.machine.driver) is Support.NONE]:
        yield Result.warn(
            f"{ARCH_LIST} leaves out this GPU's {listed(lacking)}",
            fix,
            details=[f"what is built with {ARCH_LIST}={text} does not run here"],
            subject=ARCH_LIST,
        )


def _missing_tools(ctx: Context, jit: Jit, builder: str | None) -> Iterator[Result]:
    train = ctx.job.train
    needs = dict.fromkeys(("nvcc", "ninja", "c++"), builder) if builder else {}
    if train.strategy.startswith("zero") and train.offload != "none":
        needs = dict.fromkeys(("ninja", "c++"), "DeepSpeed's CPU optimizer") | needs
    if train.compile:
        needs.setdefault("cc" if ctx.job.uses_cuda else "c++", "torch.compile")
    for tool, user in needs.items():
        if jit.tools is not None and tool not in jit.tools and not (tool == "nvcc" and jit.nvcc):
            fix = Fix("install the CUDA toolkit of torch's version, and point CUDA_HOME at it")
            if tool in _PACKAGES:
                fix = Fix(f"install {_PACKAGES[tool]}", paste=f"sudo apt-get install {_PACKAGES[tool]}")
            yield Result.warn(f"{user} needs {tool}, which is not there", fix, subject=tool)


def _unfit_nvcc(ctx: Context, nvcc: str | None) -> str | None:
    version, torch = release(nvcc)[:2], ctx.machine.torch.cuda
    if not version:
        return None
    if release(torch) and release(torch)[0] != version[0]:
        return f"nvcc is {nvcc}, and torch is built with {torch}"
    for capability in [] if why_no_gpus(ctx) else capabilities(in_use(ctx)):
        number = number_of(capability)
        if version < release(_FIRST_TOOLKIT.get(number)) or number < _OLDEST_GPU.get(version[0], 0):
            return f"nvcc {nvcc} cannot build for capability {capability}"
    return None
