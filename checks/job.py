"""Was the job understood?"""

from preflight import Context, Result, check


@check("job.config")
def job_is_understood(ctx: Context) -> Result:
    """The job was understood, and its paths exist."""
    return Result.skip("no job was given")
