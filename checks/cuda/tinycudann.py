"""tinycudann keeps one binary for each compute capability, and picks one of them when it is imported."""

from preflight import Context, Fix
from preflight.records.software import Extension

from .installs import pip
from .stakes import capabilities, visible
from .targets import Target, number_of

NAME = "tinycudann"
LAST_WITHOUT_FUSED_MLP = 70

_SOURCE = "git+https://github.com/NVlabs/tiny-cuda-nn/#subdirectory=bindings/torch"
# Below the GPU's own capability, `tinycudann/modules.py` tries only these.
_TRIED = (120, 101, 100, 90, 89, 87, 86, 80, 75, 72, 70, 62, 61, 60, 53, 52, 50, 37, 35, 30, 21, 20)


def builds(extension: Extension, targets: list[Target]) -> list[int]:
    """Empty up to version 1.5, which has one binary and no choice. A hand-written machine file gives only targets."""
    if extension.name != NAME:
        return []
    if extension.builds or extension.path:
        return [number_of(capability) for capability in extension.builds or ()]
    return [target.number for target in targets]


def wanted(ctx: Context) -> int:
    """It goes by the oldest visible GPU, whether or not a rank runs there."""
    return number_of(capabilities(visible(ctx))[0])


def choice(available: list[int], target: int) -> int | None:
    return max((build for build in available if build == target or (build < target and build in _TRIED)), default=None)


def rebuild(ctx: Context) -> Fix:
    """It ignores TORCH_CUDA_ARCH_LIST."""
    numbers = ",".join(str(number_of(capability)) for capability in capabilities(visible(ctx)))
    setting = f"export TCNN_CUDA_ARCHITECTURES={numbers}\n" if numbers else ""
    install = f"{pip(ctx)} install --force-reinstall --no-deps --no-cache-dir --no-build-isolation \\\n  '{_SOURCE}'"
    return Fix("rebuild it here", paste=setting + install)
