"""Combinations of settings that a library refuses, as a table."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from preflight import TRAINERS, Context, Fix, Result, satisfies

from ..cuda.gpus import hit_by, model, variable, why_no_gpus

AMPERE = 8.0

_SPREAD = ("auto", "balanced", "balanced_low_0")  # device maps that put parts of a model on every GPU
_AS_GIVEN = ("transformers", "trl")  # these hand the settings on unchanged; the others repair some


class Refusal(NamedTuple):
    """One combination. It applies where all of its conditions hold, and a failure rests on each key in `keys`."""

    name: str  # the finding's subject, and its rule
    summary: str  # `{gpu}`, `{map}` and `{pickled}` are filled in
    error: str  # what the library says
    fixes: tuple[Fix, ...] = ()
    keys: Mapping[str, Container[Any]] = MappingProxyType({})  # the values that each job key must have
    versions: Mapping[str, str] = MappingProxyType({})  # by distribution; an unknown version is in no range
    below_capability: float | None = None
    also: Callable[[Context], object] = lambda ctx: True
    fix_for: Callable[[Context], Fix] | None = None  # where the fix depends on the job
    rests_on: tuple[str, ...] = ()  # the keys that `also` reads
    is_fatal: bool = True  # False where something that we cannot see may get the job past it
    needs_gpu: bool = True  # only a run that took a step on a GPU, real or virtual, has got past it


def _has_ranks(ctx: Context) -> bool:
    return ctx.job.world_size > 1


def _prefetches(ctx: Context) -> bool:
    return ctx.job.origin("loader.prefetch_factor") == "stated"


def _unsafe_globals(ctx: Context) -> tuple[str, ...]:
    script, checkpoint = ctx.job.script, ctx.sizes.checkpoint
    is_lifted = variable(ctx, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD") is not None
    if is_lifted or not checkpoint or not script or not script.plain_load or "ultralytics" in script.imports:
        return ()  # ultralytics is known to replace `torch.load` when it is imported
    return checkpoint.unsafe_globals


def _has_only_pickles(ctx: Context) -> bool:
    weights = ctx.sizes.model.weights if ctx.sizes.model else None
    return weights is not None and weights.format == "torch"


def _storage_fix(ctx: Context) -> Fix:
    dtype = ctx.job.model.dtype or "bfloat16"
    return Fix(f"store them as {dtype}, like the other weights", set={"model.quant_storage": dtype})


_NO_DEVICE_MAP = Fix("pass no `device_map` to `from_pretrained`", set={"model.device_map": None})
_IN_FP16 = Fix("train in fp16, with loss scaling", set={"train.precision": "fp16-mixed"})
_FP32_WEIGHTS = Fix("load the weights as float32; autocast still computes in fp16", set={"model.dtype": "float32"})
_ONE_WORKER = Fix("use a worker", set={"loader.num_workers": 1})
_SCALED = {"train.grad_scaler": (True,), "train.strategy": ("ddp",), "train.framework": (*_AS_GIVEN, None)}
_ZERO3 = {"train.strategy": ("zero3",), "train.framework": (*_AS_GIVEN, None)}

REFUSALS = (
    Refusal(
        name="tf32",
        summary="the {gpu} is too old for tf32",
        error="--tf32 requires Ampere or a newer GPU arch",
        fixes=(Fix("switch it off", set={"train.tf32": False}),),
        keys={"train.tf32": (True,), "train.framework": TRAINERS},
        below_capability=AMPERE,
    ),
    Refusal(  # `cuda.devices` reports bf16 autocast, which such a torch refuses in any framework
        name="bf16",
        summary="the {gpu} is too old for DeepSpeed's bf16",
        error="Your setup doesn't support bf16/gpu",
        fixes=(_IN_FP16,),
        keys={
            "train.precision": ("bf16-mixed",),
            "train.autocast": (False,),
            "train.strategy": ("zero1", "zero2", "zero3"),
            "train.framework": TRAINERS,
        },
        versions={"torch": "<2.2"},
        below_capability=AMPERE,
    ),
    Refusal(
        name="fp16-weights",
        summary="fp16 weights cannot be trained under a gradient scaler",
        error="Attempting to unscale FP16 gradients",
        fixes=(_FP32_WEIGHTS,),
        keys={"model.dtype": ("float16",), "model.method": ("full",), **_SCALED},
    ),
    Refusal(
        name="bf16-weights",
        summary="bf16 weights cannot be trained under fp16's gradient scaler",
        error="not implemented for 'BFloat16'",
        fixes=(_FP32_WEIGHTS, Fix("or train in bf16, which needs no scaler")),
        keys={"model.dtype": ("bfloat16",), "model.method": ("full",), **_SCALED},
        also=lambda ctx: ctx.job.uses_cuda,
    ),
    Refusal(
        name="fp16-adapters",
        summary="fp16 adapters cannot be trained under a gradient scaler",
        error="Attempting to unscale FP16 gradients",
        fixes=(Fix("cast the trained parameters to float32", set={"model.lora_dtype": "float32"}),),
        keys={"model.lora_dtype": ("float16",), "model.method": ("lora", "qlora"), **_SCALED},
    ),
    Refusal(
        name="zero3-device-map",
        summary="ZeRO-3 does not go with device_map={map}",
        error="DeepSpeed Zero-3 is not compatible with passing a `device_map`",
        fixes=(_NO_DEVICE_MAP,),
        keys={"model.device_map": _SPREAD, **_ZERO3},
        also=_has_ranks,
        rests_on=("launch.nproc",),
    ),
    Refusal(  # it gets through if the script loads its model before it reads DeepSpeed's settings
        name="zero3-device-map",
        summary="ZeRO-3 does not go with device_map={map}",
        error="DeepSpeed Zero-3 is not compatible with passing a `device_map`",
        fixes=(_NO_DEVICE_MAP,),
        keys=_ZERO3,
        also=lambda ctx: ctx.job.model.device_map,
        is_fatal=False,
    ),
    Refusal(  # it gets through if each rank sees one GPU, or the model's layers cannot be split
        name="device-map-ranks",
        summary="each rank spreads its model over every GPU: device_map={map}",
        error="You can't train a model that has been loaded with `device_map='auto'` in any distributed mode",
        fixes=(_NO_DEVICE_MAP, Fix("launch one process", set={"launch.nproc": 1})),
        keys={"model.device_map": _SPREAD, "train.strategy": ("ddp", "fsdp", "zero1", "zero2")},
        also=lambda ctx: ctx.job.launch.nproc > 1,
        is_fatal=False,
    ),
    Refusal(
        name="quant-storage",
        summary="FSDP1 cannot shard 4-bit weights that are stored as integers",
        error="Cannot flatten integer dtype tensors",
        keys={
            "model.method": ("qlora",),
            "model.quant_storage": ("uint8",),
            "train.strategy": ("fsdp",),
            "train.fsdp_version": (1,),
            "train.framework": TRAINERS,
        },
        also=lambda ctx: _has_ranks(ctx) and ctx.job.model.quant_bits == 4,
        rests_on=("launch.nproc",),
        fix_for=_storage_fix,
    ),
    Refusal(
        name="weights-only",
        summary="torch.load refuses the {pickled} in the checkpoint",
        error="Weights only load failed",
        fixes=(
            Fix("if you trust the file, say so", paste="torch.load(..., weights_only=False)"),
            Fix("or, without changing the code", paste="export TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"),
        ),
        versions={"torch": ">=2.6"},
        also=_unsafe_globals,
        rests_on=("model.checkpoint", "shell", "script:load"),
        needs_gpu=False,
    ),
    Refusal(  # the Hub may have a converted copy, which transformers then fetches
        name="pickled-weights",
        summary="transformers loads no .bin weights with a torch before 2.6",
        error="we now require users to upgrade torch to at least v2.6",
        fixes=(Fix("upgrade torch to 2.6, or use a copy of the model in safetensors"),),
        keys={"train.framework": TRAINERS},
        versions={"torch": "<2.6", "transformers": ">=4.52"},
        also=_has_only_pickles,
        needs_gpu=False,
        is_fatal=False,
    ),
    Refusal(
        name="persistent-workers",
        summary="persistent workers need at least one worker",
        error="persistent_workers option needs num_workers > 0",
        fixes=(_ONE_WORKER, Fix("do not keep workers", set={"loader.persistent_workers": False})),
        keys={"loader.persistent_workers": (True,), "loader.num_workers": (0,), "train.framework": _AS_GIVEN},
        needs_gpu=False,
    ),
    Refusal(
        name="prefetch",
        summary="a prefetch factor needs at least one worker",
        error="--dataloader_prefetch_factor can only be set when data is loaded in a different process",
        fixes=(_ONE_WORKER,),
        keys={"loader.num_workers": (0,), "train.framework": _AS_GIVEN},
        also=_prefetches,
        needs_gpu=False,
    ),
    Refusal(
        name="group-size",
        summary="GRPO needs at least 2 generations of each prompt",
        error="GRPO requires at least 2 generations per prompt",
        fixes=(Fix("compare two", set={"generation.group_size": 2}),),
        keys={"generation.group_size": (1,), "train.objective": ("grpo",), "train.framework": ("trl",)},
    ),
)


def refused_settings(ctx: Context) -> Iterator[Result]:
    """Yield a finding for each refusal that applies. Of several with one name, the first counts."""
    reported = set()
    for refusal in REFUSALS:
        if refusal.name not in reported and _applies(ctx, refusal) and (finding := _finding(ctx, refusal)):
            reported.add(refusal.name)
            yield replace(finding, point="gpu step" if refusal.needs_gpu else "start")


def _applies(ctx: Context, refusal: Refusal) -> bool:
    if not all(ctx.job.value(key) in values for key, values in refusal.keys.items()) or not refusal.also(ctx):
        return False
    return all(satisfies(ctx.machine.package_version(name), wanted) for name, wanted in refusal.versions.items())


def _finding(ctx: Context, refusal: Refusal) -> Result | None:
    is_fatal, gpu = refusal.is_fatal, ""
    if least := refusal.below_capability:
        hit = hit_by(ctx, lambda gpu: gpu.capability and float(gpu.capability) < least)
        if why_no_gpus(ctx) or not hit.gpus:
            return None
        is_fatal, gpu = is_fatal and hit.is_certain, model(hit.gpus[0][1])
    pickled = next(iter(_unsafe_globals(ctx)), "")
    summary = refusal.summary.format(gpu=gpu, map=ctx.job.model.device_map, pickled=pickled)
    details = [f'it ends in "{refusal.error}"']
    fixes = [refusal.fix_for(ctx)] if refusal.fix_for else refusal.fixes
    if not is_fatal:
        return Result.warn(summary, fixes, details=details, subject=refusal.name)
    rests_on = [*(key for key in refusal.keys if key != "train.framework"), *refusal.rests_on]
    if "train.framework" in refusal.keys:
        rests_on += ctx.job.framework_keys
    if refusal.versions:
        rests_on.append("machine.python")
    return Result.fail(summary, fixes, details=details, subject=refusal.name, rests_on=rests_on, rule=refusal.name)
