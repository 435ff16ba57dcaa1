"""What a job compiles when it starts, and whether the machine's tools can do that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from preflight import Context, Fix, Jit, Result, release, satisfies

from .code import Reasons, fatal_if
from .gpus import capabilities, in_use, variable, why_no_gpus
from .installs import pip
from .support import TRITON_USERS, extensions_of, required_extensions, version_of
from .targets import number_of

HEADERS = "Python.h"

# From DeepSpeed's op_builder. Outside the first range its CPU operators are built without looking at nvcc.
CPU_OPERATORS_CHECK_NVCC = ">=0.12.4,<0.20"
IMPORT_RUNS_NVCC = ">=0.14.1,<0.19.5"
# The last entry of `cuda_minor_mismatch_ok` there, by release.
_DEEPSPEED_KNOWS = (
    (">=0.9.3,<0.12.1", (12, 1)),
    (">=0.12.1,<0.14.3", (12, 3)),
    (">=0.14.3,<0.15.3", (12, 5)),
    (">=0.15.3,<0.16.4", (12, 6)),
    (">=0.16.4,<0.17.2", (12, 8)),
)

_FIRST_TOOLKIT = {80: "11.0", 86: "11.1", 89: "11.8", 90: "11.8", 100: "12.8", 103: "12.9", 120: "12.8", 121: "12.9"}
_OLDEST_GPU = {12: 50, 13: 75}  # that each major version of nvcc compiles for
_DEBIAN_PACKAGES = {"cc": "gcc", "c++": "g++"}
_FOR_CPP = ("ninja", "c++", HEADERS)
_FOR_CUDA = ("nvcc", *_FOR_CPP)
_FOR_TRITON = ("cc", HEADERS)


class LaunchBuild(NamedTuple):
    """Something that is compiled at launch."""

    title: str
    tools: tuple[str, ...]
    reasons: Reasons = None  # None: the job may get by without it
    folder: str | None = None  # its name in torch's build cache
    wants_torchs_nvcc: bool = False  # it refuses an nvcc of another major version, if there is one
    has_kernels: bool = False  # nvcc compiles it for the GPUs


def builds_of(ctx: Context) -> list[LaunchBuild]:
    """List what the job builds, the surest first. A script's own call of `cpp_extension.load` is not seen."""
    builds = [*_deepspeed(ctx), *_compiled_graphs(ctx)]
    if ctx.job.uses_cuda:
        builds += _triton_kernels(ctx)
        sources = [one.name for one in ctx.machine.extensions or () if one.source_only]
        builds += [
            LaunchBuild(name, _FOR_CUDA, folder=name, wants_torchs_nvcc=True, has_kernels=True)
            for name in required_extensions(ctx)
            if name in sources
        ]
    return sorted(builds, key=lambda build: build.reasons is None)


def _deepspeed(ctx: Context) -> Iterator[LaunchBuild]:
    job = ctx.job
    needs = [need for need in job.needs if need.name == "deepspeed"]
    if not needs:
        return
    operators, key = job.requires.operators, "requires.operators"
    if operators is None:
        offloads = job.train.strategy.startswith("zero") and job.train.offload != "none"
        operators = ("cpu_adam",) if offloads else ()
        key = "train.offload"
    uses_it = next((need.rests_on for need in needs if need.is_sure), None)
    reasons = None if uses_it is None else (*uses_it, key)
    version = version_of(ctx, "deepspeed")
    on_nvidia = job.uses_cuda and ctx.machine.torch.flavour in ("cuda", None)
    for operator in _not_prebuilt(ctx, operators):
        title = f"DeepSpeed's {operator}"
        if operator.startswith("fused_") and on_nvidia:
            yield LaunchBuild(title, _FOR_CUDA, reasons, operator, wants_torchs_nvcc=True, has_kernels=True)
        else:
            checks_nvcc = on_nvidia and satisfies(version, CPU_OPERATORS_CHECK_NVCC) is not False
            yield LaunchBuild(title, _FOR_CPP, reasons, operator, wants_torchs_nvcc=checks_nvcc)
    if on_nvidia and (in_range := satisfies(version, IMPORT_RUNS_NVCC)) is not False:
        yield LaunchBuild("importing DeepSpeed", ("nvcc",), uses_it if in_range else None)


def _not_prebuilt(ctx: Context, operators: tuple[str, ...]) -> list[str]:
    prebuilt = (ctx.machine.jit or Jit()).operators
    if prebuilt is None and extensions_of(ctx, "deepspeed"):  # it holds binaries, and we cannot tell which
        return []
    return [operator for operator in operators if operator not in (prebuilt or ())]


def _compiled_graphs(ctx: Context) -> Iterator[LaunchBuild]:
    """Never sure: some of `torch.compile`'s backends build nothing."""
    if ctx.job.train.compile:
        yield LaunchBuild("torch.compile", _FOR_TRITON if ctx.job.uses_cuda else ("c++", HEADERS))


def _triton_kernels(ctx: Context) -> Iterator[LaunchBuild]:
    """Triton builds a launcher in C for its kernels, unless its cache has one from an earlier run."""
    is_first_run = (ctx.machine.jit or Jit()).triton_cache is False
    for need in ctx.job.needs:
        if need.name == "triton" or need.name in TRITON_USERS:
            is_fatal = is_first_run and need.is_implied and need.is_sure
            title = "Triton" if need.name == "triton" else f"Triton, for {need.name},"
            yield LaunchBuild(title, _FOR_TRITON, need.rests_on if is_fatal else None)


def missing_tools(ctx: Context, jit: Jit, builds: list[LaunchBuild]) -> Iterator[Result]:
    """Yield one finding for each tool that a build needs and the machine lacks."""
    if ctx.machine.platform == "win32":  # its compilers are found through the registry, and Triton brings its own
        return
    for tool in (*_FOR_CUDA, "cc"):
        build = next((build for build in builds if tool in build.tools), None)
        if build and _lacks(jit, tool):
            needed = {"cc": "a C compiler", "c++": "a C++ compiler"}.get(tool, tool)
            finding = Result.warn(f"{build.title} needs {needed}", _provide(ctx, tool), subject=tool)
            yield fatal_if(None if _may_skip(ctx, build, tool) else build.reasons, finding)


def _lacks(jit: Jit, tool: str) -> bool:
    if tool == HEADERS:
        return jit.python_headers is False
    return jit.tools is not None and tool not in jit.tools and not (tool == "nvcc" and jit.nvcc)


def _may_skip(ctx: Context, build: LaunchBuild, tool: str) -> bool:
    """ninja compiles nothing where torch's cache holds the finished build."""
    is_cached = any(one.jit and one.name == build.folder for one in ctx.machine.extensions or ())
    return is_cached and tool == HEADERS


def _provide(ctx: Context, tool: str) -> Fix:
    if tool == "nvcc":
        return install_toolkit(ctx)
    if tool == "ninja":
        return Fix("install ninja", paste=f"{pip(ctx)} install ninja")
    package = _DEBIAN_PACKAGES.get(tool)
    if package is None:
        version = ".".join(map(str, release(ctx.machine.python.version)[:2])) or "3"
        package = f"python{version}-dev"
    return Fix(f"install {package}", paste=f"sudo apt-get install {package}")


def install_toolkit(ctx: Context) -> Fix:
    """Return the fix that gives builds an nvcc of torch's own version."""
    cuda = ctx.machine.torch.cuda
    if not cuda:
        return Fix("install the CUDA toolkit of torch's version, and point CUDA_HOME at it")
    return Fix(
        f"install the CUDA {cuda} toolkit, and point CUDA_HOME at it", paste=f"export CUDA_HOME=/usr/local/cuda-{cuda}"
    )


def unfit_nvcc(ctx: Context, nvcc: str | None, builds: list[LaunchBuild]) -> Result | None:
    """Report an nvcc that one of the builds cannot use."""
    if mismatch := other_major_version(ctx, nvcc):
        build = next((build for build in builds if build.wants_torchs_nvcc), None)
        is_allowed = variable(ctx, "DS_SKIP_CUDA_CHECK") == "1"
        if build and not (is_allowed and build.title.startswith("DeepSpeed")):
            details = [f"{build.title} is built at launch, and needs the same major version"]
            finding = Result.warn(mismatch, install_toolkit(ctx), details=details, subject="nvcc")
            return fatal_if(build.reasons, replace(finding, rule="deepspeed-nvcc"))
    elif newer := _newer_than_deepspeed_knows(ctx, nvcc, builds):
        return newer
    build = next((build for build in builds if build.has_kernels), None)
    if build and (unsupported := unsupported_by_nvcc(ctx, nvcc)):
        details = [f'{build.title} is built at launch, which ends in "Unsupported gpu architecture"']
        return Result.warn(unsupported, _toolkit_for_the_gpus(ctx), details=details, subject="nvcc")
    return None


def _newer_than_deepspeed_knows(ctx: Context, nvcc: str | None, builds: list[LaunchBuild]) -> Result | None:
    """Such a DeepSpeed takes another minor version of CUDA only if its own list has both."""
    torch, version = ctx.machine.torch.cuda, version_of(ctx, "deepspeed")
    newest = next((cuda for releases, cuda in _DEEPSPEED_KNOWS if satisfies(version, releases)), None)
    build = next((one for one in builds if one.wants_torchs_nvcc and one.title.startswith("DeepSpeed")), None)
    both = {release(nvcc)[:2], release(torch)[:2]}
    if not newest or not build or () in both or len(both) == 1 or max(both) <= newest:
        return None
    if variable(ctx, "DS_SKIP_CUDA_CHECK") == "1":
        return None
    return Result.warn(
        f"DeepSpeed {version} refuses nvcc {nvcc} beside torch's {torch}",
        [Fix("let it build all the same", paste="export DS_SKIP_CUDA_CHECK=1"), Fix("or upgrade DeepSpeed")],
        details=[f"{build.title} is built at launch, and this release knows CUDA up to {newest[0]}.{newest[1]}"],
        subject="nvcc",
    )


def other_major_version(ctx: Context, nvcc: str | None) -> str | None:
    """Say so if nvcc and torch differ in their major version of CUDA."""
    torch = ctx.machine.torch.cuda
    if release(nvcc) and release(torch) and release(nvcc)[0] != release(torch)[0]:
        return f"nvcc is {nvcc}, and torch is built with {torch}"
    return None


def unsupported_by_nvcc(ctx: Context, nvcc: str | None) -> str | None:
    """Say so if nvcc is too old or too new for one of the job's GPUs."""
    version = release(nvcc)[:2]
    if not version or why_no_gpus(ctx):
        return None
    for capability in capabilities(in_use(ctx)):
        number = number_of(capability)
        if version < release(_FIRST_TOOLKIT.get(number)) or number < _OLDEST_GPU.get(version[0], 0):
            return f"nvcc {nvcc} cannot build for capability {capability}"
    return None


def _toolkit_for_the_gpus(ctx: Context) -> Fix:
    """torch's own version will not do where torch itself runs on the GPU only through an older one's code."""
    if not unsupported_by_nvcc(ctx, ctx.machine.torch.cuda):
        return install_toolkit(ctx)
    firsts = [_FIRST_TOOLKIT.get(number_of(capability), "") for capability in capabilities(in_use(ctx))]
    first = max(firsts, key=release)
    toolkit = f"the CUDA {first} toolkit or a later one" if first else "an older CUDA toolkit"
    return Fix(f"install {toolkit}, with a torch of its major version, and point CUDA_HOME at it")
