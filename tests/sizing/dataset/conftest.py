import pytest

from preflight.sizing import dataset


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    """A loaded machine must not cut the sampling short."""
    for name in ("LISTING_SECONDS", "SAMPLING_SECONDS", "STALLED_SECONDS"):
        monkeypatch.setattr(dataset, name, 300)
