"""Does torch hold code for these GPUs?"""

from preflight import Context, Result, check
from preflight.records.gpu import Gpu

from .installs import install_torch, name_the_interpreter, update_driver
from .stakes import capabilities, hit_by, in_use, knows_software, leave_out, model, verdict, why_no_gpus
from .targets import Support, shown, support, targets_of

NO_KERNEL = 'the first kernel dies with "no kernel image is available for execution on the device"'


@check("cuda.arch")
def torch_has_code(ctx: Context) -> Result:
    """torch holds code for the compute capability of each GPU."""
    torch = ctx.machine.torch
    if reason := why_no_gpus(ctx):
        return Result.skip(reason)
    if torch.installed is False or torch.flavour not in ("cuda", None):
        return Result.skip("there is no CUDA build of torch")
    targets, present = targets_of(torch.archs or ()), capabilities(in_use(ctx))
    if not targets or not present:
        return Result.skip("the GPUs' compute capability is unknown" if targets else "torch's targets are unknown")

    def level(gpu: Gpu) -> Support:
        return support(targets, gpu.capability, torch.cuda, ctx.machine.driver) if gpu.capability else Support.NATIVE

    built = f"this torch is built for {shown(targets)}"
    if (hit := hit_by(ctx, lambda gpu: level(gpu) < Support.PTX)).gpus:
        gpu = hit.gpus[0][1]
        fixes, effect = install_torch(ctx), NO_KERNEL
        if level(gpu) is Support.PTX_TOO_NEW:
            fixes.append(update_driver(ctx, torch.cuda))
            effect = "its PTX would do, but the driver is too old to compile that"
        return verdict(hit.is_certain and knows_software(ctx))(
            f"torch has no code for the {model(gpu)} ({gpu.capability})",
            [*fixes, *leave_out(ctx, hit.gpus), *name_the_interpreter(ctx)],
            details=[built, effect],
        )
    if slow := [gpu for _, gpu in in_use(ctx) if level(gpu) is Support.PTX]:
        return Result.warn(
            f"torch runs on the {model(slow[0])} only through PTX",
            install_torch(ctx),
            details=[built, "the driver compiles every kernel at its first use, which can take many minutes"],
        )
    return Result.ok(f"torch has code for compute capability {', '.join(present)}", details=[built])
