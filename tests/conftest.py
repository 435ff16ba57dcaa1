import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path_factory):
    """No test reads or writes the remembered measurements of the user, or of another test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "caches" / os.urandom(8).hex()))


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    """The terminal and the scheduler of whoever runs the tests must not show through."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "PET_", "PREFLIGHT_")) or name in (
            "FORCE_COLOR",
            "NO_COLOR",
            "COLUMNS",
            "LC_ALL",
        ):
            monkeypatch.delenv(name)
