import pytest


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Deep enough that a search upwards from a config finds nothing of another test's."""
    folder = tmp_path.joinpath(*"abcdefg")
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
