"""Shared libraries that the job's packages cannot find, or find in the wrong place."""

import posixpath
import shlex
from collections.abc import Iterator
from dataclasses import replace

from preflight import Context, Fix, MissingLibrary, Result, ShadowedLibrary, distribution_of, satisfies

from ..cuda.installs import install_torch, name_the_interpreter, pip
from ..cuda.support import extensions_of

BITSANDBYTES_FOLLOWS_TORCH = ">=0.43"  # an older one searches the system for CUDA, and was often patched by hand

# Libraries that only the system provides, by the start of their names, with Debian's package.
_DEBIAN_PACKAGES = {
    "libaio.": "libaio-dev",
    "libEGL.": "libegl1",
    "libGL.": "libgl1",
    "libglib-2.0.": "libglib2.0-0",
    "libgomp.": "libgomp1",
    "libgthread-2.0.": "libglib2.0-0",
    "libibverbs.": "libibverbs1",
    "libICE.": "libice6",
    "libnuma.": "libnuma1",
    "libSM.": "libsm6",
    "libsndfile.": "libsndfile1",
    "libX11.": "libx11-6",
    "libxcb.": "libxcb1",
    "libXext.": "libxext6",
    "libXrender.": "libxrender1",
}
# These leave it to the dynamic loader to find what their binaries need.
_LOAD_NOTHING_FIRST = ("torch", "causal_conv1d", "flash_attn", "flash_attn_interface", "mamba_ssm")


def missing_libraries(ctx: Context) -> Iterator[Result]:
    """Yield one finding for each package that cannot load a library."""
    imports, used = ctx.machine.imports, ctx.job.packages
    by_package: dict[str, list[MissingLibrary]] = {}
    for missing in (imports and imports.missing_libraries) or ():
        if missing.package and missing.library and (missing.imported_as or missing.package) in used:
            by_package.setdefault(missing.package, []).append(missing)
    for package, libraries in by_package.items():
        if package != "bitsandbytes":
            # A kept measurement may come from another node that shares this environment, but not these libraries.
            ran_here = ctx.measurement is not None and ctx.measurement.is_fresh
            yield replace(_unloadable(ctx, package, libraries), point="start" if ran_here else None)
        elif ctx.job.uses_cuda:
            yield _bitsandbytes(ctx, libraries[0])


def _unloadable(ctx: Context, package: str, libraries: list[MissingLibrary]) -> Result:
    names = [missing.library or "" for missing in libraries]
    debian = [_DEBIAN_PACKAGES[start] for name in names for start in _DEBIAN_PACKAGES if name.startswith(start)]
    summary = f"{package} cannot find {names[0]}"
    needs_glibc = names[0].startswith("GLIBC_")
    error = f"version `{names[0]}' not found" if needs_glibc else f"{names[0]}: cannot open shared object file"
    details = [f'importing it dies with "{error}"']
    if names[1:]:
        details.append(f"also missing: {', '.join(names[1:])}")
    if libraries[0].imported_as not in (package, None):
        details.append(f"{libraries[0].imported_as} requires it")
    fixes = [*_provide(ctx, package, debian), *name_the_interpreter(ctx)]
    if not debian and not needs_glibc:
        fixes.append(Fix("if the library is installed, add its folder to LD_LIBRARY_PATH"))
    need = next((need for need in ctx.job.needs if need.name == package and need.is_sure), None)
    # Any other library may be one that the package's Python code loads first, from a folder of its own.
    if need and (debian or needs_glibc or package in _LOAD_NOTHING_FIRST):
        rests_on = [*need.rests_on, "machine.python", "shell"]
        return Result.fail(summary, fixes, details=details, subject=package, rests_on=rests_on, rule="fact")
    return Result.warn(summary, fixes, details=details, subject=package)


def _provide(ctx: Context, package: str, debian: list[str]) -> list[Fix]:
    fixes = []
    if package == "cv2":
        windowed = [name for name in ctx.machine.packages or () if name.startswith("opencv-")] or ["opencv-python"]
        headless = f"{windowed[0].removesuffix('-headless')}-headless"
        paste = f"{pip(ctx)} uninstall -y {shlex.join(windowed)}\n{pip(ctx)} install {shlex.quote(headless)}"
        fixes.append(Fix("use the OpenCV that opens no windows", paste=paste))
    if debian:
        paste = f"sudo apt-get install {' '.join(dict.fromkeys(debian))}"
        fixes.append(Fix("install the system's library", paste=paste))
    elif package == "torch":
        fixes += install_torch(ctx)
    else:
        fixes.append(Fix(f"install a {distribution_of(package)} that is built for this machine and this torch"))
    return fixes


def _bitsandbytes(ctx: Context, missing: MissingLibrary) -> Result:
    machine = ctx.machine
    summary = f"bitsandbytes has no library for CUDA {machine.torch.cuda}"
    fixes = [Fix("upgrade it", paste=f"{pip(ctx)} install --upgrade --no-deps bitsandbytes")]
    if (machine.env or {}).get("BNB_CUDA_VERSION"):
        summary = "bitsandbytes has no library for BNB_CUDA_VERSION"
        fixes.insert(0, Fix("let it choose", paste="unset BNB_CUDA_VERSION"))
    details = [f"it loads {missing.library}, which it does not ship; its first quantized operation dies"]
    needs = ctx.job.needs
    need = next((need for need in needs if need.name == "bitsandbytes" and need.is_implied and need.is_sure), None)
    follows_torch = satisfies(machine.package_version("bitsandbytes"), BITSANDBYTES_FOLLOWS_TORCH)
    if need and follows_torch and not extensions_of(ctx, "bitsandbytes"):
        rests_on = [*need.rests_on, "launch.device", "machine.python", "shell"]
        return Result.fail(summary, fixes, details=details, subject="bitsandbytes", rests_on=rests_on, rule="fact")
    return Result.warn(summary, fixes, details=details, subject="bitsandbytes")


def shadowed_libraries(ctx: Context) -> Iterator[Result]:
    """Yield one finding for each of NVIDIA's libraries of which torch would load an older copy."""
    imports = ctx.machine.imports
    for shadowed in (imports and imports.shadowed) or ():
        if not shadowed.library or not shadowed.cause:
            continue
        library = shadowed.library.partition(".")[0].partition("_")[0]
        summary = f"{shadowed.cause} gives torch an older {library}"
        versions = f"{shadowed.version or 'of another version'}, and torch came with {shadowed.wheel_version}"
        details = [f"{shadowed.path} is {versions}"]
        fix = _unshadow(ctx, shadowed)
        if shadowed.missing_symbol:
            details.append(f"importing torch dies with: undefined symbol: {shadowed.missing_symbol}")
            rests_on = ["machine.python", "shell"]
            yield Result.fail(summary, fix, details=details, subject=library, rests_on=rests_on, rule="fact")
        elif ctx.job.uses_cuda:
            yield Result.warn(summary, fix, details=details, subject=library)


def _unshadow(ctx: Context, shadowed: ShadowedLibrary) -> Fix:
    if shadowed.cause == "LD_PRELOAD":
        return Fix("take it out of LD_PRELOAD", paste="unset LD_PRELOAD")
    if shadowed.cause == "LD_LIBRARY_PATH":
        folder = posixpath.dirname(shadowed.path or "")
        listed = (ctx.machine.env or {}).get("LD_LIBRARY_PATH", "").split(":")
        kept = ":".join(one for one in listed if one and one.rstrip("/") != folder.rstrip("/") and "$" not in one)
        paste = f"export LD_LIBRARY_PATH={shlex.quote(kept)}" if kept else "unset LD_LIBRARY_PATH"
        return Fix(f"take {folder} out of LD_LIBRARY_PATH", paste=paste)
    own = shlex.quote(f"{shadowed.wheel}=={shadowed.wheel_version}")
    remove = f"{pip(ctx)} uninstall -y {shlex.quote(shadowed.cause or '')}"
    return Fix("put torch's own back", paste=f"{remove}\n{pip(ctx)} install --force-reinstall --no-deps {own}")
