"""Building the package, with a C compiler and without."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LIBRARIES = {
    f"{native.parent.relative_to(ROOT)}/lib{native.parent.name}.so" for native in ROOT.glob("preflight/**/native")
}

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a compiler")


def build(kind, source, folder, **env):
    call = f"from setuptools import build_meta; build_meta.build_{kind}({str(folder)!r})"
    done = subprocess.run([sys.executable, "-c", call], cwd=source, env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return next(folder.iterdir()), done.stderr.decode()


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("preflight", "checks"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return build("sdist", source, tmp_path_factory.mktemp("sdist"))[0]


def wheel_from(sdist, folder, **env):
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "source", filter="data")
    wheel, messages = build("wheel", next((folder / "source").iterdir()), folder / "wheel", **env)
    return wheel.name, set(zipfile.ZipFile(wheel).namelist()), messages


def test_one_wheel_holds_the_libraries_for_every_python_and_they_compile_without_a_warning(sdist, tmp_path):
    name, files, messages = wheel_from(sdist, tmp_path, CFLAGS="-Werror")
    assert "-py3-none-linux_" in name
    assert {file for file in files if file.endswith(".so")} == LIBRARIES != set(), messages


def test_a_release_refuses_to_go_without_its_libraries(sdist, tmp_path):
    with pytest.raises(AssertionError, match="/no/compiler"):
        wheel_from(sdist, tmp_path, CC="/no/compiler", PREFLIGHT_REQUIRE_LIBRARIES="1")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_is_valid():
    done = subprocess.run(["actionlint", *ROOT.glob(".github/workflows/*.yml")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_rest_installs_without_a_compiler(sdist, tmp_path):
    _, files, _ = wheel_from(sdist, tmp_path, CC="/no/compiler")
    assert "preflight/runner/virtual_gpu/__init__.py" in files
    assert not LIBRARIES & files
