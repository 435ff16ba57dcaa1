"""Judging compiled code, torch's own or an extension's, against the job's GPUs."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from preflight import Context, Fix, Gpu, Result

from .gpus import Hit, hit_by, leave_out, model, visible
from .installs import name_the_interpreter, update_driver
from .targets import Arch, Support, shown, support

# The job keys from which it follows that the job uses something. None: it may not use it at all.
Reasons = tuple[str, ...] | None


def fatal_if(reasons: Reasons, finding: Result) -> Result:
    """Make a warning about what is installed a failure, if the job is known to use that."""
    if reasons is None:
        return finding
    return replace(finding, status="fail", rests_on=(*reasons, "machine.python"))


class Code(NamedTuple):
    """Kernels that were compiled together."""

    name: str
    targets: list[Arch]
    ptx_from: str | None  # the CUDA version that its PTX comes from

    @property
    def built_for(self) -> str:
        """Its targets, as a sentence."""
        return f"{self.name} is built for {shown(self.targets)}"

    def hit(self, ctx: Context, *levels: Support) -> Hit:
        """Find the job's GPUs that it supports at one of these levels."""
        return hit_by(ctx, self._has_level(ctx, *levels))

    def cannot_run(self, ctx: Context, fixes: list[Fix], reasons: Reasons) -> Result | None:
        """Report a GPU that none of the code runs on."""
        lacks_code = self._has_level(ctx, Support.NONE, Support.PTX_TOO_NEW)
        hit = hit_by(ctx, lacks_code)
        if not hit.gpus:
            return None
        effect = 'its first kernel dies with "no kernel image is available for execution on the device"'
        if not self.hit(ctx, Support.NONE).gpus:
            fixes = [update_driver(ctx, self.ptx_from), *fixes]
            effect = "its PTX would do, but the driver is too old to compile that"
        gpu, unusable = hit.gpus[0][1], [(number, gpu) for number, gpu in visible(ctx) if lacks_code(gpu)]
        finding = Result.warn(
            f"{self.name} has no code for the {model(gpu)}",
            [*fixes, *leave_out(ctx, unusable), *name_the_interpreter(ctx)],
            details=[f"{self.built_for}, and the GPU's compute capability is {gpu.capability}", effect],
        )
        return fatal_if(reasons, finding) if hit.is_certain else finding

    def needs_compiling(self, ctx: Context, fixes: list[Fix]) -> Result | None:
        """Report a GPU that the code runs on only through PTX."""
        if not (gpus := self.hit(ctx, Support.PTX).gpus):
            return None
        return Result.warn(
            f"{self.name} runs on the {model(gpus[0][1])} only through PTX",
            fixes,
            details=[self.built_for, "the driver compiles each kernel at its first use, which can take minutes"],
        )

    def _has_level(self, ctx: Context, *levels: Support) -> Callable[[Gpu], bool]:
        level_of = cache(lambda capability: support(self.targets, capability, self.ptx_from, ctx.machine.driver))
        return lambda gpu: level_of(gpu.capability) in levels
