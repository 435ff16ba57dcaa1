"""Will the script start?"""

from collections.abc import Iterator

from preflight import Context, Result, check

from .measured import script_findings


@check("job.script")
def script_starts(ctx: Context) -> Iterator[Result]:
    """The script accepts its flags, and under `measure` it runs."""
    yield from list(script_findings(ctx)) or [Result.skip("the script was not run")]
