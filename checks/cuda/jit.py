"""Can extensions be built at launch?"""

import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from preflight import Context, Fix, Jit, Lock, Result, check, plural, satisfies

from ..words import listed
from .builds import LaunchBuild, builds_of, missing_tools, other_major_version, unfit_nvcc, unsupported_by_nvcc
from .code import fatal_if
from .gpus import capabilities, in_use, variable
from .support import required_extensions
from .targets import Support, support, targets_of

ARCH_LIST = "TORCH_CUDA_ARCH_LIST"
LOCKS_ARE_ADVISORY = ">=2.14.1"  # in such a torch, a leftover lock file blocks nothing
LONGEST_BUILD_SECONDS = 3600  # a younger lock may belong to a build on another node that shares the folder
KNOWS_BLACKWELL = ">=2.6"

_CHOOSE_TOOLS = {"CC", "CUDA_HOME", "CUDA_PATH", "CXX", "PATH"}
# From torch.utils.cpp_extension, in its order: longer names first.
_FAMILIES = {
    "Kepler+Tesla": "3.7", "Kepler": "3.5+PTX", "Maxwell+Tegra": "5.3", "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX", "Volta+Tegra": "7.2", "Volta": "7.0+PTX", "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7", "Ampere": "8.0;8.6+PTX", "Ada": "8.9+PTX", "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0", "Blackwell": "10.0;10.3;12.0;12.1+PTX", "Rubin": "10.7+PTX",
}  # fmt: skip


@check("cuda.jit")
def builds_can_run(ctx: Context) -> Iterator[Result]:
    """What is compiled at launch can be: the tools are there, nvcc suits torch, and no stale lock is in the way."""
    jit, builds = _tools_of_the_job(ctx), builds_of(ctx)
    problems = [*_locks(ctx, jit.locks or (), builds), *_arch_list(ctx), *missing_tools(ctx, jit, builds)]
    if unfit := unfit_nvcc(ctx, jit.nvcc, [*builds, *_built_before(ctx, builds)]):
        problems.append(unfit)
    yield from problems or [_without_problems(ctx, jit, builds)]


def _tools_of_the_job(ctx: Context) -> Jit:
    """A machine file gives the tools that are found by default, and the job may choose others."""
    jit, job = ctx.machine.jit or Jit(), ctx.job
    chooses = job.python_wrapper or _CHOOSE_TOOLS & {*job.exported, *job.launch.env}  # `module load cuda`
    if chooses and not ctx.is_local:
        return replace(jit, nvcc=None, tools=None)
    return jit


def _built_before(ctx: Context, builds: list[LaunchBuild]) -> list[LaunchBuild]:
    """What lies in torch's cache was built by some job, and this may be the one."""
    known = {build.folder for build in builds}
    names = [one.name or "" for one in ctx.machine.extensions or () if one.jit and one.name not in known]
    return [LaunchBuild(name, (), wants_torchs_nvcc=True, has_kernels=True) for name in names]


def _without_problems(ctx: Context, jit: Jit, builds: list[LaunchBuild]) -> Result:
    if (jit.tools is None and not jit.nvcc) or ctx.machine.platform == "win32":
        return Result.skip("the build tools are unknown")
    unfit = other_major_version(ctx, jit.nvcc) or unsupported_by_nvcc(ctx, jit.nvcc)
    if ctx.machine.torch.cuda and jit.nvcc and not unfit:
        return Result.ok(f"nvcc {jit.nvcc} suits torch, and no build is locked")
    if builds and jit.tools is not None and not any("nvcc" in build.tools for build in builds):
        return Result.ok("the compilers that the job needs are there")
    if not ctx.machine.torch.cuda:
        return Result.skip("there is no CUDA build of torch")
    if "nvcc" in (jit.tools or ()) and not jit.nvcc:
        return Result.skip("nvcc's version is unknown")
    return Result.skip("no nvcc suits this torch; we saw nothing that needs it", details=[unfit] if unfit else [])


def _locks(ctx: Context, locks: tuple[Lock, ...], builds: list[LaunchBuild]) -> Iterator[Result]:
    if satisfies(ctx.machine.torch.version, LOCKS_ARE_ADVISORY):
        return
    reasons = {build.folder: build.reasons for build in builds}
    reasons |= dict.fromkeys(required_extensions(ctx), ("requires.extensions",))
    for path, age in locks:
        name = posixpath.basename(posixpath.dirname(path or "")) or "an extension"
        held = "no process here holds it"
        if age is not None:
            held += f", and it is {_age(age)} old"
        finding = Result.warn(
            f"a stale lock blocks the build of {name}",
            Fix("delete it, unless another node is building", paste=f"rm {shlex.quote(path)}" if path else ""),
            details=[held, "torch waits for it without a word and without a time limit"],
            subject=name,
        )
        is_stale = (age or 0) > LONGEST_BUILD_SECONDS and not ctx.machine.is_snapshot
        yield fatal_if(reasons.get(name), finding) if is_stale else finding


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
    if satisfies(ctx.machine.torch.version, KNOWS_BLACKWELL) is False:
        invalid += [item for item in items if re.match(r"\d\d\.", item)]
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
