"""Do built extensions hold code for these GPUs, and link against this torch?"""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from preflight import Context, Extension, Fix, Result, check, release, satisfies

from ..words import listed
from . import tinycudann
from .code import Code, Reasons, fatal_if
from .gpus import capabilities, in_use, model, why_no_gpus
from .installs import COMPANIONS, install_companion, name_the_interpreter, pip, update_driver
from .support import FLOORS, required_extensions, unsupported_gpus
from .targets import Support, shown, targets_of

TORCHVISION_NEEDS_ITS_BINARY = ">=0.17"  # older ones only warn at import

# Importing these loads no binary, or survives a broken one.
_LOAD_LATER = ("apex", "bitsandbytes", "deepspeed", "detectron2", "mmcv", "pytorch3d", "torchao", "xformers")
# These can do nothing on a GPU without their kernels. Others have a slower way, or kernels that few jobs call.
_ONLY_KERNELS = ("bitsandbytes", "flash_attn", "flash_attn_interface", "vllm")
_FOLLOW_TORCH = (*COMPANIONS, "bitsandbytes")  # their code is that for torch's CUDA version
_OPTIONAL_KERNELS = ("torchao",)  # it looks at torch and the GPU before it loads or calls any


class Use(NamedTuple):
    """What a job does with an extension."""

    is_named: bool  # it imports, implies or requires it
    loads: Reasons = None  # it cannot start without the binary
    calls: Reasons = None  # it runs the kernels


@check("cuda.extensions")
def extensions_run(ctx: Context) -> Iterator[Result]:
    """Built extensions hold code for these GPUs, and link against this torch."""
    unsupported = {finding.subject: finding for finding in _unsupported(ctx)}
    yield from unsupported.values()
    extensions = ctx.machine.extensions
    if extensions is None or ctx.machine.torch.installed is False:
        yield Result.skip("the installed extensions are unknown")
        return
    names = {name for extension in extensions for name in (extension.name, extension.package)}
    findings = [_absent(ctx, name) for name in required_extensions(ctx) if name not in names]
    findings += [_judge(ctx, extension) for extension in extensions if extension.package not in unsupported]
    if fine := [finding.subject or "" for finding in findings if finding.status == "pass"]:
        verb = "suits" if len(set(fine)) == 1 else "suit"
        what = "this torch and GPU" if ctx.machine.torch.cuda and in_use(ctx) else "this torch"
        yield Result.ok(f"{listed(fine, 2)} {verb} {what}")
    yield from findings or [Result.skip("no CUDA extension is installed")]


def _use_of(ctx: Context, extension: Extension) -> Use:
    package = extension.package
    if {extension.name, package} & {*required_extensions(ctx)}:
        return Use(True, ("requires.extensions",), ("requires.extensions",))
    needs = [need for need in ctx.job.needs if need.name in (extension.name, package)]
    for need in needs:
        if need.is_implied and need.is_sure and package in _ONLY_KERNELS:
            return Use(True, need.rests_on, need.rests_on)
    if package in _LOAD_LATER or all(need.is_implied for need in needs):
        return Use(is_named=bool(needs))
    if package == "torchvision" and satisfies(extension.version, TORCHVISION_NEEDS_ITS_BINARY) is False:
        return Use(is_named=True)
    return Use(True, loads=(), calls=None if package in COMPANIONS else ())  # most of their users call no kernel


def _unsupported(ctx: Context) -> Iterator[Result]:
    """A package that leaves a GPU out by design. The surest reason to need it comes last."""
    needs = [need for need in ctx.job.needs if need.is_sure and not why_no_gpus(ctx)]
    for need in sorted(needs, key=lambda need: need.is_implied):
        hit = unsupported_gpus(ctx, need.name)
        if not hit.gpus:
            continue
        least, gpu = FLOORS[need.name].capability, hit.gpus[0][1]
        fixes = [Fix(f"do without {need.name}, or use a GPU of capability {least} or later")]
        if need.is_implied and need.name.startswith("flash_attn"):
            fixes = [Fix("use torch's own attention", set={"train.attention": "sdpa"})]
        summary = f"{need.name} does not support the {model(gpu)}"
        details = [need.reason, f"it needs compute capability {least}, however it is built; this is {gpu.capability}"]
        if need.is_implied and hit.is_certain:
            yield Result.fail(summary, fixes, details=details, subject=need.name, rests_on=need.rests_on)
        else:
            yield Result.warn(summary, fixes, details=details, subject=need.name)


def _absent(ctx: Context, name: str) -> Result:
    fixes = [Fix(f"install {name} in the job's environment"), *name_the_interpreter(ctx)]
    if ctx.machine.is_snapshot:  # taken without this job, it lists nothing that is built at launch or beside a script
        return Result.undecided(f"{name} is not in the snapshot", fixes, subject=name)
    summary = f"the job needs {name}, which is not installed"
    return Result.fail(summary, fixes, subject=name, rests_on=["requires.extensions", "machine.python"])


def _judge(ctx: Context, extension: Extension) -> Result:
    name, use = extension.name or "an extension", _use_of(ctx, extension)
    finding = _unlinked(ctx, extension, name, use) or _on_the_gpus(ctx, extension, name, use)
    if finding.status in ("pass", "skip"):
        finding = _other_runtime(ctx, extension, name) or finding
    if finding.status == "warn" and use.calls is None and _is_optional(extension):
        finding = Result.skip(f"{name}'s kernels are optional", details=[finding.summary])
    if finding.status == "warn" and ctx.job.is_described and not use.is_named:
        ignore = Fix("if the job does not use it, say so", paste=f"--ignore {shlex.quote(f'cuda.extensions:{name}')}")
        finding = replace(finding, fixes=(*finding.fixes, ignore))
    return replace(finding, subject=name)


def _is_optional(extension: Extension) -> bool:
    """Code that is only for single GPUs, such as `sm_90a`, is a fast path that its package picks at run time."""
    if extension.name in _OPTIONAL_KERNELS:
        return True
    targets = targets_of(extension.archs or ())
    return bool(targets and all(target.suffix for target in targets) and not extension.missing_symbols)


def _unlinked(ctx: Context, extension: Extension, name: str, use: Use) -> Result | None:
    if not extension.missing_symbols:
        return None
    finding = Result.warn(
        f"{name} was built for another torch",
        [_rebuild(ctx, extension), *name_the_interpreter(ctx)],
        details=[f"loading it dies with: undefined symbol: {extension.missing_symbols[0]}"],
    )
    may_escape = extension.partly_links or extension.jit  # torch builds again if it notices that its headers changed
    return finding if may_escape else fatal_if(use.loads, finding)


def _other_runtime(ctx: Context, extension: Extension, name: str) -> Result | None:
    own, torch = release(extension.cuda)[:1], release(ctx.machine.torch.cuda)[:1]
    if not own or not torch or own == torch:
        return None
    return Result.warn(
        f"{name} is built for CUDA {own[0]}, and torch for {torch[0]}",
        _rebuild(ctx, extension),
        details=[f"it loads only where libcudart.so.{own[0]} is installed too"],
    )


def _on_the_gpus(ctx: Context, extension: Extension, name: str, use: Use) -> Result:
    targets = None if extension.archs is None else targets_of(extension.archs)
    if targets is None:
        return Result.skip(f"{name} is built at launch" if extension.source_only else f"{name}'s targets are unknown")
    reason = why_no_gpus(ctx)
    if not reason and not capabilities(in_use(ctx)):
        reason = "the GPUs' compute capability is unknown"
    if not reason and extension.package in _FOLLOW_TORCH and _torch_lacks_code(ctx):
        return Result.skip(f"{name} follows torch's build; see cuda.arch")
    if not targets and not reason and use.calls:
        return _without_cuda(ctx, extension, name, use)
    if targets and not reason:
        return _judge_code(ctx, extension, Code(name, targets, extension.ptx_needs), use)
    if extension.missing_symbols == ():
        return Result.ok(f"{name} links against this torch")
    return Result.skip(reason or f"{name} has no GPU code")


def _torch_lacks_code(ctx: Context) -> bool:
    torch = ctx.machine.torch
    targets = targets_of(torch.archs or ())
    return bool(targets and Code("torch", targets, torch.cuda).hit(ctx, Support.NONE).gpus)


def _without_cuda(ctx: Context, extension: Extension, name: str, use: Use) -> Result:
    effect = "its build found no GPU or no nvcc, and compiled only the CPU code"
    finding = Result.warn(f"{name} was built without CUDA", _rebuild(ctx, extension), details=[effect])
    return fatal_if(use.calls, finding) if extension.package in _ONLY_KERNELS else finding


def _judge_code(ctx: Context, extension: Extension, code: Code, use: Use) -> Result:
    # A build in torch's cache is compiled again when its flags change, as they do on another GPU.
    reasons = None if extension.jit else use.calls
    if builds := tinycudann.builds(extension, code.targets):
        finding = tinycudann.judge(ctx, code, builds, reasons)
    else:
        fixes = [_rebuild(ctx, extension)]
        finding = code.cannot_run(ctx, fixes, reasons)
        if not finding and use.calls is not None:
            finding = _partly_built(ctx, extension, code, fixes) or code.needs_compiling(ctx, fixes)
    return finding or Result.ok(f"{code.name} runs on these GPUs", details=[code.built_for])


def _partly_built(ctx: Context, extension: Extension, code: Code, fixes: list[Fix]) -> Result | None:
    """Judge the targets of most of its files. Files for one GPU alone, such as `9.0a`, are chosen at run time."""
    groups = sorted(extension.groups or (), key=lambda group: -(group.files or 0))
    each = (targets_of(group.archs or ()) or [] for group in groups)
    usual = code._replace(targets=next((one for one in each if not all(target.suffix for target in one)), []))
    if not usual.targets:
        return None
    built_for = f"many of its files are built only for {shown(usual.targets)}"
    if gpus := usual.hit(ctx, Support.NONE).gpus:
        details = [f"{built_for}; a kernel from one of those ends the job"]
        return Result.warn(f"parts of {code.name} have no code for the {model(gpus[0][1])}", fixes, details=details)
    if usual.hit(ctx, Support.PTX_TOO_NEW).gpus:
        details = [f"{built_for}, and only a driver for CUDA {code.ptx_from} can compile that PTX"]
        fixes = [update_driver(ctx, code.ptx_from), *fixes]
        return Result.warn(f"parts of {code.name} need a newer driver", fixes, details=details)
    return None


def _rebuild(ctx: Context, extension: Extension) -> Fix:
    name = extension.name or "it"
    if name == tinycudann.NAME:
        return tinycudann.rebuild(ctx)
    if extension.jit and extension.path:
        return Fix(
            "delete the build, and the next launch makes a new one", paste=f"rm -r {shlex.quote(extension.path)}"
        )
    if name in (*COMPANIONS, "xformers"):
        return install_companion(ctx, name)
    if name == "bitsandbytes":
        return Fix("upgrade it", paste=f"{pip(ctx)} install --upgrade --no-deps bitsandbytes")
    present = ";".join(capabilities(in_use(ctx)))
    setting = f'export TORCH_CUDA_ARCH_LIST="{present}"\n' if present else ""
    install = f"{pip(ctx)} install --force-reinstall --no-deps --no-cache-dir --no-build-isolation"
    if extension.package == "flash_attn":  # left alone, it downloads the wheel that it takes to be right
        paste = f"FLASH_ATTENTION_FORCE_BUILD=TRUE {install} flash-attn"
        return Fix("build it for this torch, or install a release that has a wheel for it", paste=paste)
    return Fix("rebuild it from its source, without any old `build` folder", paste=f"{setting}{install} PATH/TO/SOURCE")
