"""Do built extensions hold code for these GPUs, and link against this torch?"""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from preflight import Context, Fix, Result, check
from preflight.records.software import Extension
from preflight.records.versions import release

from . import tinycudann
from .code import Code
from .installs import COMPANIONS, install_companion, name_the_interpreter, pip
from .stakes import capabilities, in_use, knows_software, listed, model, verdict, why_no_gpus
from .targets import Support, shown, targets_of

# Importing these loads no binary, or survives a broken one.
_LOAD_LATER = ("apex", "bitsandbytes", "deepspeed", "detectron2", "mmcv", "pytorch3d", "torchao", "xformers")
TORCHVISION_NEEDS_ITS_BINARY = (0, 17)  # older ones only warn at import


@check("cuda.extensions")
def extensions_run(ctx: Context) -> Iterator[Result]:
    """Built extensions hold code for these GPUs, and link against this torch."""
    extensions = ctx.machine.extensions
    if extensions is None or ctx.machine.torch.installed is False:
        yield Result.skip("the installed extensions are unknown")
        return
    names = {extension.name for extension in extensions}
    findings = [_absent(ctx, name) for name in required(ctx) if name not in names]
    findings += [_judge(ctx, extension) for extension in extensions]
    if fine := [finding.subject or "" for finding in findings if finding.status == "pass"]:
        verb = "suits" if len(set(fine)) == 1 else "suit"
        yield Result.ok(
            f"{listed(fine, 2)} {verb} this torch" + " and GPU" * bool(ctx.machine.torch.cuda and in_use(ctx))
        )
    yield from findings or [Result.skip("no CUDA extension is installed")]


def required(ctx: Context) -> list[str]:
    return list(dict.fromkeys(name.partition(".")[0] for name in ctx.job.requires.extensions))


def _is_required(ctx: Context, name: str) -> bool:
    return name in required(ctx) and ctx.job.is_certain("requires.extensions")


def _is_imported(ctx: Context, name: str) -> bool:
    script = ctx.job.spec.script
    return script is not None and name in script.imports


def _is_loaded(ctx: Context, extension: Extension) -> bool:
    """Whether the job cannot start without its binary."""
    name = extension.name or ""
    survives = name == "torchvision" and () < release(extension.version) < TORCHVISION_NEEDS_ITS_BINARY
    return _is_required(ctx, name) or (_is_imported(ctx, name) and name not in _LOAD_LATER and not survives)


def _is_called(ctx: Context, name: str) -> bool:
    """Whether the job runs its kernels. Most scripts that import torchvision call none."""
    return _is_required(ctx, name) or (_is_imported(ctx, name) and name not in _LOAD_LATER + COMPANIONS)


def _absent(ctx: Context, name: str) -> Result:
    fixes = [Fix(f"install {name} in the job's environment"), *name_the_interpreter(ctx)]
    if ctx.machine.is_snapshot:  # taken without this job, it lists nothing that is built at launch or beside a script
        return Result.warn(f"{name} is not in the snapshot", fixes, subject=name)
    is_fatal = _is_required(ctx, name) and knows_software(ctx)
    return verdict(is_fatal)(f"the job needs {name}, which is not installed", fixes, subject=name)


def _judge(ctx: Context, extension: Extension) -> Result:
    name = extension.name or "an extension"
    finding = _unlinked(ctx, extension, name) or _on_the_gpus(ctx, extension, name)
    if finding.status in ("pass", "skip"):
        finding = _other_runtime(ctx, extension, name) or finding
    if finding.status == "warn" and ctx.job.is_described and name not in required(ctx) and not _is_imported(ctx, name):
        ignore = Fix("if the job does not use it, say so", paste=f"--ignore {shlex.quote(f'cuda.extensions:{name}')}")
        finding = replace(finding, fixes=(*finding.fixes, ignore))
    return replace(finding, subject=name)


def _unlinked(ctx: Context, extension: Extension, name: str) -> Result | None:
    if not extension.missing_symbols:
        return None
    may_escape = extension.partly_links or extension.jit  # torch builds again if it notices that its headers changed
    return verdict(_is_loaded(ctx, extension) and knows_software(ctx) and not may_escape)(
        f"{name} was built for another torch",
        [_rebuild(ctx, extension), *name_the_interpreter(ctx)],
        details=[f"loading it dies with: undefined symbol: {extension.missing_symbols[0]}"],
    )


def _other_runtime(ctx: Context, extension: Extension, name: str) -> Result | None:
    own, torch = release(extension.cuda)[:1], release(ctx.machine.torch.cuda)[:1]
    if not own or not torch or own == torch:
        return None
    return Result.warn(
        f"{name} is built for CUDA {own[0]}, and torch for {torch[0]}",
        _rebuild(ctx, extension),
        details=[f"it loads only where libcudart.so.{own[0]} is installed too"],
    )


def _on_the_gpus(ctx: Context, extension: Extension, name: str) -> Result:
    targets = None if extension.archs is None else targets_of(extension.archs)
    reason = why_no_gpus(ctx) or (None if capabilities(in_use(ctx)) else "the GPUs' compute capability is unknown")
    if targets is None:
        return Result.skip(f"{name} is built at launch" if extension.source_only else f"{name}'s targets are unknown")
    if not targets and not reason and name in required(ctx):
        effect = "its build found no GPU or no nvcc, and compiled only the CPU code"
        return Result.warn(f"{name} was built without CUDA", _rebuild(ctx, extension), details=[effect])
    if not targets or reason:
        if extension.missing_symbols == ():
            return Result.ok(f"{name} links against this torch")
        return Result.skip(reason or f"{name} has no GPU code")
    code = Code(name, targets, extension.ptx_needs)
    # A build in torch's cache is compiled again when its flags change, as they do on another GPU.
    is_needed = _is_called(ctx, name) and not extension.jit
    if builds := tinycudann.builds(extension, targets):
        finding = tinycudann.judge(ctx, code, builds, is_needed)
    else:
        fixes = [_rebuild(ctx, extension)]
        finding = code.cannot_run(ctx, fixes, is_needed)
        if not finding and (name in required(ctx) or _is_called(ctx, name)):
            finding = _partly_built(ctx, extension, code, fixes) or code.needs_compiling(ctx, fixes)
    return finding or Result.ok(f"{name} runs on these GPUs", details=[code.built_for])


def _partly_built(ctx: Context, extension: Extension, code: Code, fixes: list[Fix]) -> Result | None:
    """Judges the targets of most of its files. Files for one GPU alone, such as `9.0a`, are chosen at run time."""
    groups = sorted(extension.groups or (), key=lambda group: -(group.files or 0))
    each = (targets_of(group.archs or ()) or [] for group in groups)
    usual = next((targets for targets in each if not all(target.suffix for target in targets)), None)
    if not usual or not (gpus := code._replace(targets=usual).hit(ctx, Support.NONE, Support.PTX_TOO_NEW).gpus):
        return None
    effect = f"most of its files are built only for {shown(usual)}; a kernel from one of those ends the job"
    return Result.warn(f"parts of {code.name} have no code for the {model(gpus[0][1])}", fixes, details=[effect])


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
    install = f"{pip(ctx)} install --force-reinstall --no-deps --no-cache-dir --no-build-isolation PATH/TO/SOURCE"
    return Fix("rebuild it from its source, without any old `build` folder", paste=f"{setting}{install}")
