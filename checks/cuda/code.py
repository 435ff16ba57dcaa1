"""Judging compiled code, torch's own or an extension's, against the job's GPUs."""

from collections.abc import Callable
from typing import NamedTuple

from preflight import Context, Fix, Result
from preflight.records.gpu import Gpu

from .installs import name_the_interpreter, update_driver
from .stakes import Hit, hit_by, knows_software, leave_out, model, verdict, visible
from .targets import Support, Target, shown, support


class Code(NamedTuple):
    name: str
    targets: list[Target]
    ptx_from: str | None  # the CUDA version that its PTX comes from

    @property
    def built_for(self) -> str:
        return f"{self.name} is built for {shown(self.targets)}"

    def supports(self, ctx: Context, *levels: Support) -> Callable[[Gpu], bool]:
        return lambda gpu: support(self.targets, gpu.capability, self.ptx_from, ctx.machine.driver) in levels

    def hit(self, ctx: Context, *levels: Support) -> Hit:
        return hit_by(ctx, self.supports(ctx, *levels))

    def cannot_run(self, ctx: Context, fixes: list[Fix], is_needed: bool) -> Result | None:
        lacks_code = self.supports(ctx, Support.NONE, Support.PTX_TOO_NEW)
        hit = hit_by(ctx, lacks_code)
        if not hit.gpus:
            return None
        effect = 'its first kernel dies with "no kernel image is available for execution on the device"'
        if not self.hit(ctx, Support.NONE).gpus:
            fixes = [*fixes, update_driver(ctx, self.ptx_from)]
            effect = "its PTX would do, but the driver is too old to compile that"
        gpu, unusable = hit.gpus[0][1], [(number, gpu) for number, gpu in visible(ctx) if lacks_code(gpu)]
        return verdict(is_needed and hit.is_certain and knows_software(ctx))(
            f"{self.name} has no code for the {model(gpu)}",
            [*fixes, *leave_out(ctx, unusable), *name_the_interpreter(ctx)],
            details=[f"{self.built_for}, and the GPU's compute capability is {gpu.capability}", effect],
        )

    def needs_compiling(self, ctx: Context, fixes: list[Fix]) -> Result | None:
        if not (gpus := self.hit(ctx, Support.PTX).gpus):
            return None
        return Result.warn(
            f"{self.name} runs on the {model(gpus[0][1])} only through PTX",
            fixes,
            details=[self.built_for, "the driver compiles each kernel at its first use, which can take minutes"],
        )
