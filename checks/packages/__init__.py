"""Will the job's packages import?"""

from collections.abc import Iterator
from dataclasses import replace

from preflight import Context, Result, check, plural

from .libraries import missing_libraries, shadowed_libraries
from .missing import missing_packages
from .versions import version_conflicts


@check("python.packages")
def packages_import(ctx: Context) -> Iterator[Result]:
    """The packages that the job imports or implies are installed, loadable and in agreement."""
    problems = [*missing_packages(ctx), *missing_libraries(ctx), *shadowed_libraries(ctx)]
    problems += [replace(finding, point="start") for finding in version_conflicts(ctx)]
    yield from problems or [_without_problems(ctx)]


def _without_problems(ctx: Context) -> Result:
    imports = ctx.machine.imports
    if imports is None:
        return Result.skip("the installed packages are unknown")
    if ctx.machine.torch.installed is False:
        return Result.skip("the environment has no torch")
    names = {"torch", *(need.name for need in ctx.job.needs)}
    unknown = sorted(names - {"torch", *(imports.found or ())})
    if unknown:
        return Result.skip(f"{plural(len(unknown), 'import')} could not be followed", details=[", ".join(unknown)])
    if len(names) == 1:
        return Result.ok("torch has what it requires")
    return Result.ok(f"{len(names)} packages are installed, and agree", details=[", ".join(sorted(names))])
