"""Packages that the job needs and the environment lacks."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from preflight import Context, Fix, Need, Result, distribution_of, satisfies

from ..cuda.installs import COMPANIONS, install_companion, name_the_interpreter, pip
from ..cuda.support import extensions_of, unsupported_gpus

TAKES_FLASH_FROM_THE_HUB = ">=4.57"  # such a transformers uses `kernels` where flash-attn is missing

# Only these get a command to paste. Any other name may be the user's own module, and a stranger's package on PyPI.
_ON_PYPI = frozenset(
    """
    accelerate albumentations bitsandbytes cut_cross_entropy datasets decord deepspeed diffusers einops evaluate
    fire flash_attn ftfy galore_torch h5py huggingface_hub imageio kernels kornia librosa liger_kernel lightning lmdb
    loguru matplotlib mlflow mmengine nltk numpy omegaconf pandas peft pycocotools pytorch_lightning rich safetensors
    scipy sentence_transformers sentencepiece soundfile tensorboard tensorboardX termcolor tiktoken timm tokenizers
    toml torchao torchmetrics tqdm transformers triton trl tyro ultralytics unsloth vllm wandb webdataset xformers yacs
    """.split()  # noqa: SIM905
)
# No install of these works without its compiled part, so a list of extensions tells where nothing else does.
_COMPILED = ("bitsandbytes", "flash_attn", "vllm", "xformers")
_BUILT_AGAINST_TORCH = ("flash_attn",)


def missing_packages(ctx: Context) -> Iterator[Result]:
    """Yield one finding for each package that is missing, from the surest reason to need it."""
    machine = ctx.machine
    if machine.python.guessed and machine.torch.installed is False:  # this is not the job's environment
        return
    reported = {"torch", *ctx.job.requires.extensions}  # other checks say so
    needs = ctx.job.needs
    for need in sorted(needs, key=lambda need: (not need.is_sure, len(need.rests_on))):
        if need.name not in reported and (finding := _judge(ctx, need)):
            reported.add(need.name)
            yield replace(finding, point="gpu step" if need.is_implied else "start")


def _judge(ctx: Context, need: Need) -> Result | None:
    if need.is_implied and (_has_a_stand_in(ctx, need.name) or unsupported_gpus(ctx, need.name).gpus):
        return None
    imports = ctx.machine.imports
    if imports and need.name in (imports.missing or ()):
        if not need.is_sure and not need.is_implied and not _is_public(need.name):
            return None  # the script has changed its path, most likely to import this
        if folder := (imports.off_path or {}).get(need.name):
            return _off_path(need, folder)
        return _missing(ctx, need, f"{need.name} is not installed")
    if imports is None and need.is_sure and _is_not_among_extensions(ctx, need.name):
        # The others are also left out of the list when they are installed for the CPU.
        is_sure = need.name in _BUILT_AGAINST_TORCH and not ctx.machine.is_snapshot
        return _missing(ctx, need._replace(is_sure=is_sure), f"{need.name} is not among the installed extensions")
    return None


def _missing(ctx: Context, need: Need, summary: str) -> Result:
    fixes = [_install(ctx, need.name), *_do_without(ctx, need), *name_the_interpreter(ctx)]
    details = [need.reason]
    if ctx.machine.python.path:
        details.append(f"looked at {ctx.machine.python.path}")
    # That a setting makes a framework import a package is that framework's logic, unless the user names the package.
    is_inferred = need.is_implied and not (ctx.job.is_in_our_format and "requires.packages" in need.rests_on)
    finding = Result.fail(
        summary,
        fixes,
        details=details,
        subject=need.name,
        rests_on=[*need.rests_on, "machine.python", "shell"],
        rule=f"needs-{need.name}" if is_inferred else "fact",
    )
    if ctx.machine.python.guessed:  # all that is lacking may be the name of the right environment
        return replace(finding, status="warn", is_undecided=True)
    return finding if need.is_sure else replace(finding, status="warn")


def _off_path(need: Need, folder: str) -> Result:
    """A warning, as the user's shell or a wrapper may add the folder in a way that was not seen."""
    return Result.warn(
        f"{need.name} is not on the script's path",
        Fix("add its folder, or install the project", paste=f"export PYTHONPATH={shlex.quote(folder)}:$PYTHONPATH"),
        details=[need.reason, f"it lies in {folder}, and Python adds only the script's own folder"],
        subject=need.name,
    )


def _is_not_among_extensions(ctx: Context, name: str) -> bool:
    machine = ctx.machine
    if name not in _COMPILED or machine.extensions is None or machine.platform not in ("linux", None):
        return False
    return not extensions_of(ctx, name) and not machine.package_version(distribution_of(name))


def _has_a_stand_in(ctx: Context, name: str) -> bool:
    machine = ctx.machine
    if name == "tensorboard":
        return bool(machine.package_version("tensorboardX"))
    if name not in ("flash_attn", "flash_attn_interface") or not machine.package_version("kernels"):
        return False
    return satisfies(machine.package_version("transformers"), TAKES_FLASH_FROM_THE_HUB) is not False


def _is_public(name: str) -> bool:
    is_known_by_another_name = distribution_of(name) != name.lower().replace("_", "-")
    return name in _ON_PYPI or name in COMPANIONS or is_known_by_another_name


def _install(ctx: Context, name: str) -> Fix:
    if name in COMPANIONS:
        return install_companion(ctx, name)
    if name == "pkg_resources":
        return Fix("install a setuptools that still has it", paste=f"{pip(ctx)} install 'setuptools<81'")
    if not _is_public(name):
        return Fix(f"install the package that provides {name}, or add the folder that holds it to PYTHONPATH")
    flags = " --no-build-isolation" if name in _BUILT_AGAINST_TORCH else ""
    return Fix("install it", paste=f"{pip(ctx)} install {distribution_of(name)}{flags}")


def _do_without(ctx: Context, need: Need) -> list[Fix]:
    if need.is_implied and need.name == "flash_attn" and ctx.job.train.attention == "flash":
        return [Fix("use torch's own attention", set={"train.attention": "sdpa"})]
    if "optimizer.name" in need.rests_on:
        return [Fix("use torch's own AdamW", set={"optimizer.name": "adamw"})]
    return []
