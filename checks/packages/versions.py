"""Packages whose versions do not go together."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from preflight import Conflict, Context, Fix, Result, distribution_of, release, satisfies

from ..cuda.installs import COMPANIONS, install_companion, name_the_interpreter, pip

# From these releases on, torchvision and torchaudio use torch's stable interface, and outlive its release.
_STABLE_FROM = {"torchvision": (0, 29), "torchaudio": (2, 11)}


class Clash(NamedTuple):
    """A requirement that a package has and does not declare."""

    package: str  # as it is imported
    versions: str
    requires: str  # a distribution
    specifier: str
    error: str
    platform: str | None = None


# Each boundary but numpy's is from the released sources on both sides of it. numpy's is from torch's release notes.
CLASHES = (
    Clash("torch", "<2.3", "numpy", "<2", "Numpy is not available"),
    Clash("torch", ">=2.3,<2.4.1", "numpy", "<2", "Numpy is not available", platform="win32"),
    Clash("transformers", ">=4.52,<5", "torch", ">=2.1", "Disabling PyTorch because PyTorch >= 2.1 is required"),
    Clash("transformers", ">=5", "torch", ">=2.2", "Disabling PyTorch because a newer one is required"),
    Clash("transformers", ">=4.32,<4.38", "accelerate", "<1", "unexpected keyword argument 'dispatch_batches'"),
    Clash("peft", ">=0.14", "transformers", ">=4.43", "cannot import name 'EncoderDecoderCache'"),
    Clash("peft", ">=0.16,<0.18", "transformers", "<5", "cannot import name 'HybridCache'"),
    Clash("diffusers", "<0.29", "huggingface-hub", "<0.26", "cannot import name 'cached_download'"),
    Clash("datasets", "<2.14.7", "pyarrow", "<21", "module 'pyarrow' has no attribute 'PyExtensionType'"),
    Clash("deepspeed", "<0.8.2", "torch", "<2", "No module named 'torch._six'"),
    Clash("deepspeed", ">=0.7,<0.14.1", "torch", "<2.4", "cannot import name 'log'"),
    Clash("deepspeed", ">=0.7,<0.10.1", "pydantic", "<2", "'FieldInfo' object has no attribute 'required'"),
    Clash("bitsandbytes", ">=0.39,<0.45.1", "triton", "<3.2", "No module named 'triton.ops'"),
    Clash("timm", ">=0.3,<0.4", "torch", "<1.9", "cannot import name 'container_abcs'"),
    Clash("pytorch_lightning", "==1.7.*", "torchmetrics", "<1", "cannot import name '_compare_version'"),
    Clash("mmdet", "==3.3.*", "mmcv", "<2.2", "MMCV is used but incompatible"),
    Clash("mmdet", "<3", "mmcv", "<2", "MMCV is used but incompatible"),
)


# The first transformers that knows each family of models, by the name of a model of it. The first match counts.
FIRST_TRANSFORMERS = {
    r"qwen3-vl": "4.57",
    r"gpt-oss": "4.55",
    r"qwen3|llama-4-": "4.51",
    r"gemma-3-": "4.50",
    r"qwen2\.5-vl": "4.49",
    r"qwen2-vl|llama-3\.2-\d+b-vision": "4.45",
    r"llama-3\.[123]-": "4.43",
    r"gemma-2-": "4.42",
    r"gemma-": "4.38",
    r"qwen(1\.5|2)": "4.37",
    r"mixtral": "4.36",
    r"mistral": "4.34",
}


def version_conflicts(ctx: Context) -> Iterator[Result]:
    """Yield what the job's packages declare and do not get, and then the clashes that they do not declare."""
    imports, used = ctx.machine.imports, ctx.job.packages
    declared = [
        one for one in (imports and imports.conflicts) or () if one.requires and one.imported_as in (*used, None)
    ]
    yield from (_declared(ctx, conflict) for conflict in declared)
    reported = {(conflict.package, conflict.requires) for conflict in declared}
    for clash in CLASHES:
        if clash.package in used and (clash.package, clash.requires) not in reported and _applies(ctx, clash):
            yield _undeclared(ctx, clash)
    if "transformers" in used:
        yield from _unknown_model(ctx)
    if imports is None or ctx.machine.is_snapshot:  # no metadata was read for this job
        for name in COMPANIONS:
            if name in used and (name, "torch") not in reported:
                yield from _companion(ctx, name)


def _declared(ctx: Context, conflict: Conflict) -> Result:
    package, wanted = conflict.package or "a package", f"{conflict.requires}{conflict.specifier or ''}"
    summary = f"{package} requires {wanted}, and {conflict.installed or 'none'} is installed"
    fixes = [_pin(ctx, package, wanted), *name_the_interpreter(ctx)]
    subject = f"{package}+{conflict.requires}"
    script = ctx.job.script
    is_imported = script is not None and package in script.imports
    if not conflict.is_enforced:
        details = ["it may work all the same; an error in either package points here"]
        return Result.warn(summary, fixes, details=details, subject=subject)
    details = [f"{package} checks this when it is imported, and refuses to go on"]
    if not is_imported and conflict.imported_as != package:
        return Result.warn(summary, fixes, details=details, subject=subject)
    rests_on = ["machine.python", "shell"]
    if not is_imported:
        rests_on.append("train.framework")
    return Result.fail(
        summary, fixes, details=details, subject=subject, rests_on=rests_on, rule="enforced-requirements"
    )


def _pin(ctx: Context, package: str, wanted: str) -> Fix:
    if package in COMPANIONS and wanted.startswith("torch"):
        return install_companion(ctx, package)
    return Fix(f"install what {package} needs", paste=f"{pip(ctx)} install {shlex.quote(wanted)}")


def _applies(ctx: Context, clash: Clash) -> bool:
    machine = ctx.machine
    if clash.platform not in (None, machine.platform):
        return False
    own, other = machine.package_version(distribution_of(clash.package)), machine.package_version(clash.requires)
    return satisfies(own, clash.versions) is True and satisfies(other, clash.specifier) is False


def _undeclared(ctx: Context, clash: Clash) -> Result:
    """A warning, as the package may have been patched or built from source."""
    distribution = distribution_of(clash.package)
    own, other = ctx.machine.package_version(distribution), ctx.machine.package_version(clash.requires)
    fixes = [_pin(ctx, clash.package, f"{clash.requires}{clash.specifier}")]
    if clash.specifier.startswith("<"):
        fixes.append(Fix(f"upgrade {distribution}"))
    return Result.warn(
        f"{clash.package} {own} does not work with {clash.requires} {other}",
        fixes,
        details=[f'it ends in "{clash.error}"'],
        subject=f"{distribution}+{clash.requires}",
    )


def _unknown_model(ctx: Context) -> Iterator[Result]:
    """A warning, as it goes by the model's name, and a repository may bring its own code."""
    name = (ctx.job.model.path or "").rstrip("/").rpartition("/")[2]
    patterns = (pattern for pattern in FIRST_TRANSFORMERS if re.match(rf"(meta-)?({pattern})", name, re.IGNORECASE))
    first, version = FIRST_TRANSFORMERS.get(next(patterns, "")), ctx.machine.package_version("transformers")
    if first and satisfies(version, f">={first}") is False:
        yield Result.warn(
            f"transformers {version} is too old for {name}",
            _pin(ctx, "the model", f"transformers>={first}"),
            details=[f"it knows this family from {first} on"],
            subject="transformers+model",
        )


def _companion(ctx: Context, name: str) -> Iterator[Result]:
    """Each release of these is built for one release of torch: torchvision 0.21 and torchaudio 2.6 for torch 2.6."""
    version, torch = ctx.machine.package_version(name), ctx.machine.package_version("torch")
    own, present = release(version)[:2], release(torch)[:2]
    if len(own) < 2 or len(present) < 2 or present < (2, 0) or own >= _STABLE_FROM[name]:
        return
    made_for_this = (0, present[1] + 15) if name == "torchvision" else present
    if own != made_for_this:
        yield Result.warn(
            f"{name} {version} is not made for torch {torch}",
            install_companion(ctx, name),
            details=["its binary does not load, which mostly ends the import"],
            subject=f"{name}+torch",
        )
