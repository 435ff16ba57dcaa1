from tests.job.support import scratch_folder  # noqa: F401
