"""Will the job's libraries accept its settings?"""

from collections.abc import Iterator

from preflight import Context, Result, check

from .arguments import refused_arguments
from .divisions import uneven_divisions
from .refusals import refused_settings


@check("job.settings")
def settings_are_accepted(ctx: Context) -> Iterator[Result]:
    """The settings hold no combination that the framework is known to refuse."""
    if not ctx.job.is_described:
        yield Result.skip("no job was given")
        return
    problems = [*refused_arguments(ctx), *refused_settings(ctx), *uneven_divisions(ctx)]
    yield from problems or [Result.skip("no setting is one that we know to be refused")]
