"""Does torch hold code for these GPUs?"""

from preflight import Context, Result, check

from .code import Code
from .gpus import capabilities, in_use, why_no_gpus
from .installs import install_torch
from .targets import targets_of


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
    code = Code("torch", targets, torch.cuda)
    return (
        code.cannot_run(ctx, install_torch(ctx), reasons=())
        or code.needs_compiling(ctx, install_torch(ctx))
        or Result.ok(f"torch has code for compute capability {', '.join(present)}", details=[code.built_for])
    )
