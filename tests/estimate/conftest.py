import pytest


@pytest.fixture(autouse=True)
def empty_hub_cache(monkeypatch, tmp_path):
    """Models are sized from the built-in table, whatever this machine has downloaded."""
    monkeypatch.setenv("HF_HOME", str(tmp_path))
