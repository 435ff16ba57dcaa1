import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

TERMINAL = ("FORCE_COLOR", "NO_COLOR", "COLUMNS", "LC_ALL")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a test that would skip fails instead")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"it must not skip here: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path_factory):
    """No test reads or writes the remembered measurements of the user, or of another test."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "caches" / os.urandom(8).hex()))


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    """The terminal and the scheduler of whoever runs the tests must not show through."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "PET_", "PREFLIGHT_")) or name in TERMINAL:
            monkeypatch.delenv(name)
