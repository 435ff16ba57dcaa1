import shutil
from types import SimpleNamespace

import pytest

from preflight.job.native import read_settings
from preflight.machine.software import probe_software
from preflight.machine.target import Target
from preflight.records.spec import JobSpec
from tests.stubs import binaries
from tests.support import JOB_FILE


@pytest.fixture(scope="session")
def kernels(tmp_path_factory):
    """Objects that nvcc has compiled, once for all tests."""
    folder = tmp_path_factory.mktemp("kernels")
    return SimpleNamespace(
        turing=binaries.kernel_object(folder, "turing", "sm_75", "compute_75"),
        ampere=binaries.kernel_object(folder, "ampere", "sm_86"),
        special=binaries.kernel_object(folder, "special", "sm_90a", "sm_100f", flags=["-Xfatbin=-compress-all"]),
        relocatable=binaries.kernel_object(folder, "relocatable", "sm_80", flags=["-rdc=true"]),
    )


@pytest.fixture(scope="session")
def torch_package(tmp_path_factory):
    return binaries.torch_package(tmp_path_factory.mktemp("torch"))


@pytest.fixture
def env(tmp_path, torch_package, monkeypatch):
    """A Python 3.8 environment that holds torch, with a way to probe it."""
    python, site = binaries.virtual_environment(tmp_path / "venv")
    shutil.copytree(torch_package, site / "torch")
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")

    def probe(job=None, **variables):
        environ = {"HOME": str(tmp_path), "PATH": "", "CUDA_HOME": str(tmp_path / "cuda")} | variables
        spec = job if isinstance(job, JobSpec) else JobSpec(read_settings(job or {}, JOB_FILE))
        return probe_software(Target(spec, environ, str(python)))

    def extensions(job=None, **variables):
        return {extension.name: extension for extension in probe(job, **variables).extensions}

    return SimpleNamespace(python=python, site=site, probe=probe, extensions=extensions)
