from tests.job.commands import scratch_folder  # noqa: F401
