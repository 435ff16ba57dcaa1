"""Does every rank get a GPU that can do what the job asks of it?"""

from collections import Counter
from collections.abc import Iterator

from preflight import Context, Fix, Result, check, plural, release

from .gpus import Hit, hit_by, in_use, model, other_maker, variable, visible, why_no_gpus
from .installs import reach_the_gpus

VISIBLE = "CUDA_VISIBLE_DEVICES"
AMPERE, VOLTA = 8.0, 7.0
EMULATES_BF16 = (2, 2)  # an older torch refuses bf16 autocast before Ampere


@check("cuda.devices")
def one_gpu_per_rank(ctx: Context) -> Iterator[Result]:
    """Every rank has a GPU of its own that supports the job's precision."""
    machine, maker = ctx.machine, other_maker(ctx.machine)
    if ctx.job.launch.device == "cpu" or (machine.gpus is None and not maker):
        yield Result.skip(why_no_gpus(ctx) or "")
    elif "$" in (variable(ctx, VISIBLE) or "") and VISIBLE in ctx.job.launch.env:
        yield Result.skip(f"{VISIBLE} is only known at launch")
    elif maker:
        yield _of_another_maker(ctx, maker)
    elif not machine.visible_gpus:
        yield _none_visible(ctx)
    elif reason := why_no_gpus(ctx):
        yield Result.skip(reason)
    else:
        yield _count(ctx)
        yield from _features(ctx)


def _of_another_maker(ctx: Context, maker: str) -> Result:
    torch = ctx.machine.torch
    may_be_rocm = not torch.cuda and torch.flavour in ("rocm", None)  # ROCm answers to the name `cuda`
    if maker == "AMD" and may_be_rocm and ctx.machine.visible_gpus:
        return _count(ctx)
    if ctx.job.launch.device != "cuda" or (maker == "AMD" and may_be_rocm):
        return Result.skip(why_no_gpus(ctx) or "")
    if maker == "AMD":
        cure = Fix("install torch's ROCm build, from pytorch.org/get-started")
        return Result.warn("this torch cannot use an AMD GPU", [cure, *_on_the_cpu(ctx)])
    device = "mps" if maker == "Apple" else "xpu"
    cure = Fix(f"train on `{device}` or the CPU, and say so", set={"launch.device": "auto"})
    return Result.warn(f"{maker} GPUs have no CUDA, and are not inspected", cure)


def _on_the_cpu(ctx: Context) -> list[Fix]:
    if ctx.job.launch.device != "cuda":
        return []
    changes = {"launch.device": "cpu"}
    if ctx.job.launch.backend == "nccl" and ctx.job.origin("launch.backend") != "default":
        changes["launch.backend"] = "gloo"
    paste = "--set launch.device=cpu" if ctx.job.origin("launch.device") == "default" else ""
    return [Fix("if it is meant to train on the CPU, say so", set=changes, paste=paste)]


def _none_visible(ctx: Context) -> Result:
    job, gpus, wanted = ctx.job, ctx.machine.gpus or (), variable(ctx, VISIBLE)
    on_purpose = not gpus or (wanted is not None and wanted.strip() in ("", "-1"))
    if job.launch.device == "auto" and on_purpose:
        return Result.skip("no GPU is visible" + (", so the job runs on the CPU" if job.is_described else ""))
    details = []
    if not gpus:
        summary = "the job asks its scheduler for no GPU" if job.resources.gpus == 0 else "no GPU is visible"
        fixes = reach_the_gpus(ctx)
    elif wanted is not None and not all(gpu.mig == () for gpu in gpus):
        summary = f"{VISIBLE}={wanted[:20]!r} hides every GPU"
        if not on_purpose:
            details.append(_numbering(len(gpus)))
        fixes = [_show_all(ctx)]
    else:
        summary = "MIG is on, and there is no instance to run on"
        fixes = [Fix("create an instance, or turn MIG off", paste="sudo nvidia-smi -mig 0")]
    if job.launch.device == "auto":
        return Result.warn(summary, fixes, details=details)
    rests_on = ("launch.device", *_narrowing_keys(ctx))
    return Result.fail(summary, [*fixes, *_on_the_cpu(ctx)], details=details, rests_on=rests_on)


def _narrowing_keys(ctx: Context) -> list[str]:
    """Return the keys by which the job itself narrows its GPUs."""
    job = ctx.job
    narrows = {
        "launch.env": VISIBLE in job.launch.env,
        "launch.unset": VISIBLE in job.launch.unset,
        "resources.gpus": job.resources.gpus is not None,
    }
    return [key for key, applies in narrows.items() if applies]


def _numbering(count: int) -> str:
    known = "only GPU 0" if count == 1 else f"GPUs 0 to {count - 1}"
    return f"there is {known} here; the list ends at its first invalid entry, and a repeated one empties it"


def _show_all(ctx: Context) -> Fix:
    if VISIBLE in ctx.job.launch.env:
        return Fix(f"take {VISIBLE} out of the launch")
    if variable(ctx, "SLURM_JOB_ID"):
        return reach_the_gpus(ctx)[0]
    return Fix("show the job every GPU", paste=f"unset {VISIBLE}")


def _count(ctx: Context) -> Result:
    job, gpus = ctx.job, visible(ctx)
    models = Counter(model(gpu) for _, gpu in in_use(ctx))
    cards = ", ".join(f"{count} × {name}" for name, count in models.items())
    if not job.is_described:
        return Result.ok(cards)
    if job.launch.nproc <= len(gpus):
        if ctx.machine.gpu_order_is_certain:
            return Result.ok(f"{plural(job.launch.nproc, 'rank')} on {cards}")
        order = "CUDA puts the fastest GPU first; CUDA_DEVICE_ORDER=PCI_BUS_ID numbers them as nvidia-smi does"
        return Result.ok(f"{plural(job.launch.nproc, 'rank')} among {cards}", details=[order])
    if _is_bound_to_one(ctx):
        return Result.ok(f"this rank has its own {model(gpus[0][1])}")
    return _too_few(ctx)


def _is_bound_to_one(ctx: Context) -> bool:
    """Slurm, or the script itself, may show each running rank only its own GPU."""
    job = ctx.job
    if not job.inside_rank or variable(ctx, VISIBLE) is None or len(visible(ctx)) > 1:
        return False
    return job.launch.launcher in ("srun", "mpirun") or len(ctx.machine.gpus or ()) >= job.launch.nproc


def _too_few(ctx: Context) -> Result:
    job, present = ctx.job, ctx.machine.gpus or ()
    ranks, count = job.launch.nproc, len(visible(ctx))
    fixes = [Fix(f"launch {plural(count, 'rank')}", set={"launch.nproc": count})]
    details = ['a rank without one dies with "invalid device ordinal", or NCCL\'s "Duplicate GPU detected"']
    is_fatal = True
    if job.resources.gpus == count and (ctx.runs_elsewhere or job.scheduler != "docker"):
        fixes.append(Fix(f"ask for {ranks} GPUs", set={"resources.gpus": ranks}))
    elif any(gpu.mig for _, gpu in visible(ctx)):
        details = ["a process that sees a MIG instance gets no other GPU, and NCCL does not work between instances"]
        is_fatal = job.uses_nccl and sum(gpu.mig is None for gpu in present) < ranks
    elif len(present) > count and (wanted := variable(ctx, VISIBLE)) is not None:
        details.append(f"{VISIBLE}={wanted} shows {count} of this machine's {len(present)}")
        fixes += [_show_all(ctx)] if len(present) >= ranks else []
    if job.launch.backend == "gloo":
        details.append("with gloo, ranks can share a GPU if the script arranges it")
        is_fatal = False
    there = "1 GPU is" if count == 1 else f"{count} GPUs are"
    summary = f"{ranks} ranks, but only {there} visible"
    if not is_fatal:
        return Result.warn(summary, fixes, details=details)
    return Result.fail(summary, fixes, details=details, rests_on=("launch.nproc", *_narrowing_keys(ctx)))


def _features(ctx: Context) -> Iterator[Result]:
    train, torch = ctx.job.train, release(ctx.machine.torch.version)

    def older_than(capability: float) -> Hit:
        return hit_by(ctx, lambda gpu: gpu.capability and float(gpu.capability) < capability)

    def lacks(hit: Hit, what: str, key: str, ends_it: bool, fix: Fix, detail: str) -> Result:
        summary, subject = f"the {model(hit.gpus[0][1])} is too old for {what}", key.partition(".")[2]
        if ends_it and hit.is_certain:
            return Result.fail(summary, fix, details=[detail], subject=subject, rests_on=[key])
        return Result.warn(summary, fix, details=[detail], subject=subject)

    if train.precision.startswith("bf16") and (hit := older_than(AMPERE)).gpus:
        refuses = train.autocast and () < torch < EMULATES_BF16
        effect = "this torch refuses it" if refuses else "torch emulates it slowly, and many trainers refuse to start"
        fix = Fix("train in fp16, with loss scaling", set={"train.precision": "fp16-mixed"})
        yield lacks(hit, "bf16", "train.precision", refuses, fix, f"bf16 needs compute capability 8.0; below, {effect}")
    # Where a framework names the flash_attn package, cuda.extensions judges that.
    if train.attention == "flash" and ctx.job.is_in_our_format and (hit := older_than(AMPERE)).gpus:
        fix = Fix("use torch's own attention", set={"train.attention": "sdpa"})
        yield lacks(hit, "FlashAttention", "train.attention", True, fix, "version 2 needs compute capability 8.0")
    if train.compile and (hit := older_than(VOLTA)).gpus:
        fix = Fix("do not compile", set={"train.compile": False})
        yield lacks(hit, "torch.compile", "train.compile", True, fix, "Triton needs compute capability 7.0")
