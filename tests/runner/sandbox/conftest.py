import os
import sys

import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The working directory, with an old checkpoint and log. Scratch space and the caches lie beside it."""
    for name in ("project/out", "tmp", "home"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("last.pt", "train.log"):
        (tmp_path / "project/out" / name).write_text("precious\n")
    for name in [name for name in os.environ if name.startswith(("HF_", "TORCH_HOME", "TRANSFORMERS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home/.cache"))
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"
