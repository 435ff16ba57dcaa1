"""tinycudann keeps one binary for each compute capability, and picks one of them when it is imported."""

from preflight import Context, Extension, Fix, Result

from ..words import listed
from .code import Code, Reasons, fatal_if
from .gpus import capabilities, visible
from .installs import pip
from .targets import Arch, number_of

NAME = "tinycudann"
LAST_WITHOUT_FUSED_MLP = 70

_SOURCE = "git+https://github.com/NVlabs/tiny-cuda-nn/#subdirectory=bindings/torch"
# Below the GPU's own capability, `tinycudann/modules.py` tries only these.
_TRIED = (120, 101, 100, 90, 89, 87, 86, 80, 75, 72, 70, 62, 61, 60, 53, 52, 50, 37, 35, 30, 21, 20)


def builds(extension: Extension, targets: list[Arch]) -> list[int]:
    """List its builds. None up to version 1.5, which has no choice; a hand-written machine file gives only targets."""
    if extension.name != NAME:
        return []
    if extension.builds or extension.path:
        return [number_of(capability) for capability in extension.builds or ()]
    return [target.number for target in targets]


def judge(ctx: Context, code: Code, available: list[int], reasons: Reasons) -> Result | None:
    """Judge the one build that it would import."""
    wanted = number_of(capabilities(visible(ctx))[0])  # the oldest visible GPU, whether or not a rank runs there
    chosen = max((one for one in available if one == wanted or (one < wanted and one in _TRIED)), default=None)
    if chosen is None:
        finding = Result.warn(
            f"{NAME} is built for {listed(map(str, sorted(available)))}; the GPU is {wanted}",
            rebuild(ctx),
            details=['importing it dies with "Could not find compatible tinycudann extension"'],
        )
        sees_that_gpu = len(visible(ctx)) == len(ctx.machine.gpus or ()) or ctx.machine.gpu_order_is_certain
        return fatal_if(reasons, finding) if sees_that_gpu else finding
    code = code._replace(targets=[target for target in code.targets if target.number == chosen] or code.targets)
    if (broken := code.cannot_run(ctx, [rebuild(ctx)], reasons)) or chosen == wanted:
        return broken
    details = ["it warns about this at import, but runs: this is no reason for a crash"]
    if chosen <= LAST_WITHOUT_FUSED_MLP < wanted:
        details.append("this build has no FullyFusedMLP, and falls back to the slower CutlassMLP")
    return Result.warn(f"{NAME} is built for {chosen}, and slower on {wanted}", rebuild(ctx), details=details)


def rebuild(ctx: Context) -> Fix:
    """Return the command that builds it for these GPUs. It ignores TORCH_CUDA_ARCH_LIST."""
    numbers = ",".join(str(number_of(capability)) for capability in capabilities(visible(ctx)))
    setting = f"export TCNN_CUDA_ARCHITECTURES={numbers}\n" if numbers else ""
    install = f"{pip(ctx)} install --force-reinstall --no-deps --no-cache-dir --no-build-isolation \\\n  '{_SOURCE}'"
    return Fix("rebuild it here", paste=setting + install)
