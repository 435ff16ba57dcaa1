"""python.packages on real environments, with the interpreter and the dynamic loader as oracles."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from preflight.job import read_job
from preflight.machine.file import machine_data, machine_from
from preflight.machine.software import probe_software
from preflight.machine.software.extensions import bitsandbytes_library
from preflight.machine.target import Target
from preflight.records.request import Request
from tests.stubs.binaries import calling, shared_library, write
from tests.support import run_preflight, text_of, verdicts

SOFTWARE = ("python", "torch", "packages", "imports", "extensions")


@pytest.fixture
def venv(tmp_path, torch_package, monkeypatch):
    """A virtual environment that runs, and a job's folder."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    python, (site,) = str(tmp_path / "venv/bin/python"), tmp_path.glob("venv/lib/*/site-packages")
    shutil.copytree(torch_package, site / "torch")
    monkeypatch.chdir(write(tmp_path / "job/train.py").parent)

    def judge(script, command="python train.py", **variables):
        write("train.py", script)
        spec = read_job(Request(command=tuple(command.split()), machine="unused"))
        data = machine_data(probe_software(Target(spec, {"HOME": str(tmp_path), **variables}, python)))
        machine = json.loads(json.dumps({name: data[name] for name in SOFTWARE}))
        return verdicts(spec, machine | {"env": variables})["python.packages"]

    def error(script, **variables):
        write("train.py", script)
        return subprocess.run([python, "train.py"], env=variables, capture_output=True, text=True).stderr

    def install(name, version, *requirements, module=None):
        write(site / (module or name) / "__init__.py")
        lines = "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
        write(site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\n{lines}\nRequires-Dist: in-the-text\n")

    return SimpleNamespace(site=site, judge=judge, error=error, install=install)


FILES = {
    "job/helper.py": "import absent_below\n",
    "job/setup_paths.py": "import sys\ndef add(path):\n    sys.path.append(path)\nadd('../elsewhere')\n",
    "job/own/__init__.py": "from . import part\n",
    "job/own/part.py": "import json\ntry:\n    import absent\nexcept ImportError:\n    pass\n",
    "job/loose/module.py": "",
    "elsewhere/vendored.py": "",
    "linked/by_pth/__init__.py": "",
    "SITE/space/inner/__init__.py": "",
    "SITE/single.py": "",
    "base/chained/__init__.py": "",
    "SITE/_project_editable.pth": "import _project_editable\n",
    "SITE/_project_editable.py": "import sys, types\nsys.modules['hooked'] = types.ModuleType('hooked')\n",
}


@pytest.mark.parametrize(
    "script",
    [
        "import absent",
        "import os\nfrom absent.inner import name",
        "import helper",
        "if __name__ == '__main__':\n    import absent",
        "# sys.path.append('..')\nimport absent",
        "import absent\nimport sys\nsys.path.append('../elsewhere')",
        "import vendored",
        "import fcntl, pwd, resource",
        "import imp",
        "import tomllib",
        "import distutils",
        "import own, loose.module, single, space.inner, by_pth, hooked, chained",
        "try:\n    import absent\nexcept ImportError:\n    pass",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import absent",
        "def later():\n    import absent",
        "import sys\nsys.path.insert(0, '../elsewhere')\nimport vendored",
        "import setup_paths\nimport vendored",
        "import sys, json\nsys.modules['absent'] = json\nimport absent",
    ],
)
def test_a_package_is_missing_exactly_when_python_says_so(venv, tmp_path, script):
    for name, text in FILES.items():
        write(tmp_path / name.replace("SITE", str(venv.site)), text)
    write(venv.site / "linked.pth", f"{tmp_path}/linked\nimport site; site.addsitedir('{tmp_path}/base')\n")
    verdict = venv.judge(script)
    assert (verdict.status == "fail") == ("ModuleNotFoundError" in venv.error(script))
    assert verdict.status != "warn"


@pytest.mark.parametrize("folder", [".", "src"])
def test_what_the_projects_own_package_imports_is_looked_for(venv, folder):
    write("tools/run.py", "import project.data\n")
    write(f"{folder}/project/data.py", "from project import images\n")
    write(f"{folder}/project/images.py", "import cv2\n")
    verdict = venv.judge("", command="python tools/run.py", PYTHONPATH=folder)
    assert (verdict.status, verdict.summary) == ("warn", "cv2 is not installed")


@pytest.mark.parametrize(("command", "status"), [("python tools/run.py", "warn"), ("python -m tools.run", "pass")])
def test_the_working_directory_is_on_the_path_only_of_a_module(venv, command, status):
    write("tools/run.py", "import project.model\n")
    write("project/model.py")
    verdict = venv.judge("", command=command)
    assert verdict.status == status
    assert (f"export PYTHONPATH={os.getcwd()}:" in text_of(verdict)) == (status == "warn")
    assert bool(subprocess.run([sys.executable, *command.split()[1:]], capture_output=True).stderr) == (
        status == "warn"
    )


def test_only_a_known_package_gets_a_command_to_paste(venv):
    assert "pip install opencv-python-headless" in text_of(venv.judge("import cv2"))
    assert "pip install" not in text_of(venv.judge("import my_own_tools"))
    assert venv.judge("import sys\nsys.path.append('..')\nimport cv2").status == "warn"


@pytest.mark.parametrize("file", ["more.pth", "sitecustomize.py"])
def test_start_up_code_may_add_anything(venv, file):
    write(venv.site / file, "import os, sys; sys.path.append(os.environ['MORE'])\n")
    assert venv.judge("import absent").status == "skip"


def test_a_relative_path_follows_the_jobs_working_directory(venv):
    write("project/tools/run.py", "import shared_code\n")
    write("project/lib/shared_code.py")
    write("run.sh", "#!/bin/bash\ncd project\nexport PYTHONPATH=lib\npython tools/run.py\n")
    assert venv.judge("", command="bash run.sh").status == "pass"


@pytest.mark.parametrize("path", ["$SOMEWHERE/src", "code.zip"])
def test_a_path_that_cannot_be_listed_may_hold_anything(venv, path):
    assert venv.judge("import absent", PYTHONPATH=path).status == "skip"


@pytest.mark.parametrize(
    ("requirement", "installed", "status"),
    [
        ("base>=2", "1.9", "warn"),
        ("Base[fast] (<2,>=1)", "2.0", "warn"),
        ("base~=1.4", "2.0", "warn"),
        ("other", "1.0", "warn"),
        ("base>=2; python_version >= '3'", "1.9", "warn"),
        ("base>=2", "2.0.0a0+vendor", "pass"),
        ("base==2.0", "2.0.0+cu128", "pass"),
        ("base>=2; python_version < '3'", "1.9", "pass"),
        ("base>=2; extra == 'all'", "1.9", "pass"),
        ("base>=2; no marker", "1.9", "pass"),
        ("base @ https://example.org/base.zip", "1.9", "pass"),
        ("base>=2", "unversioned", "pass"),
        ("nvidia-nccl-cu12==2.21.5", "1.9", "pass"),
    ],
)
def test_declared_requirements(venv, requirement, installed, status):
    venv.install("tool", "1.0", requirement)
    venv.install("base", installed)
    venv.install("unused", "1.0", "base>=99")
    assert venv.judge("import tool").status == status


def test_habitual_pins_count_only_when_the_package_is_too_old(venv):
    venv.install("fsspec", "2025.3.0")
    venv.install("newer", "1.0", "fsspec>=2023.1,<=2024.9")
    venv.install("older", "1.0", "fsspec>=2026.1")
    assert [venv.judge(f"import {name}").status for name in ("newer", "older")] == ["pass", "warn"]


def test_the_metadata_of_unused_packages_is_never_opened(venv):
    venv.install("tool", "1.0", "base")
    venv.install("base", "1.0")
    (venv.site / "base-1.0.dist-info/METADATA").write_text("Requires-Dist: absent\n")
    assert venv.judge("import tool").status == "pass"


def test_transformers_enforces_its_requirements(venv):
    real = importlib.util.find_spec("transformers") or pytest.skip("no transformers")
    venv.install("transformers", "5.0.0", "tokenizers>=0.22", "typer>=99")
    for name in ("dependency_versions_check.py", "dependency_versions_table.py"):
        shutil.copy(os.path.join(os.path.dirname(real.origin), name), venv.site / "transformers")
    venv.install("tokenizers", "0.13.3")
    venv.install("typer", "1.0")
    venv.install("trainer", "1.0", "transformers")
    assert [one.status for one in venv.judge("import transformers").findings] == ["fail", "warn"]
    assert venv.judge("import trainer").status == "warn"
    write(venv.site / "transformers/dependency_versions_check.py", "# patched")
    assert venv.judge("import transformers").status == "warn"


def needing(path, library, *flags, source=""):
    """A binary that links to a library which is then thrown away."""
    stand_in = shared_library(path.parent / "linked" / library, "", f"-Wl,-soname,{library}")
    shared_library(path, source, stand_in, *flags)
    shutil.rmtree(stand_in.parent)


def test_a_system_library_that_the_loader_cannot_find(venv, tmp_path):
    """OpenCV's own layout: the module brings Qt, which needs the system's GL."""
    needing(venv.site / "opencv.libs/libQt5Gui.so.5", "libGL.so.99", "-Wl,-soname,libQt5Gui.so.5")
    needing(venv.site / "cv2/cv2.abi3.so", "libQt5Gui.so.5", "-Wl,--disable-new-dtags,-rpath,$ORIGIN/../opencv.libs")
    needing(venv.site / "cv2/optional.so", "libabsent.so.1")
    venv.install("opencv_python", "4.10", module="cv2")
    write(venv.site / "cv2/__init__.py", "import ctypes; ctypes.CDLL(__path__[0] + '/cv2.abi3.so')")
    venv.install("detector", "1.0", "opencv-python")

    verdict = venv.judge("import cv2")
    assert "libGL.so.99: cannot open" in venv.error("import cv2")
    assert verdict.status == "fail" and "install libgl1" in text_of(verdict) and "-headless" in text_of(verdict)
    assert venv.judge("import detector").status == "warn"
    assert venv.judge("import json").status == "pass"

    folder = str(shared_library(tmp_path / "gl/libGL.so.99").parent)
    assert not venv.error("import cv2", LD_LIBRARY_PATH=folder)
    assert venv.judge("import cv2", LD_LIBRARY_PATH=folder).status == "pass"


def test_an_unknown_library_only_warns(venv):
    needing(venv.site / "tool/_core.abi3.so", "libvendor.so.3")
    write(venv.site / "tool/__init__.py", "from ._core import run\n")
    assert venv.judge("import tool").status == "warn"


def test_a_wheel_for_a_newer_glibc(venv, tmp_path):
    versions = write(tmp_path / "versions", "GLIBC_2.99 { global: recent; };")
    flags = f"-Wl,-soname,libm.so.6,--version-script={versions}"
    newer = shared_library(tmp_path / "libm.so.6", "void recent(void) {}", flags)
    shared_library(venv.site / "flash_attn_2_cuda.so", calling("recent"), newer)
    write(venv.site / "flash_attn/__init__.py", "import flash_attn_2_cuda")
    verdict = venv.judge("import flash_attn")
    assert "version `GLIBC_2.99' not found" in venv.error("import flash_attn")
    assert verdict.status == "fail" and "version `GLIBC_2.99' not found" in text_of(verdict)


LOAD_TORCH = "import ctypes, site; ctypes.CDLL(site.getsitepackages()[0] + '/torch/lib/libtorch_python.so')"
OLD_NCCL, NCCL = "void ncclInit(void) {}", "void ncclInit(void) {} void ncclCommSplit(void) {}"


def torch_with_nccl(venv, tags, *calls):
    library = shared_library(venv.site / "nvidia/nccl/lib/libnccl.so.2", NCCL, "-Wl,-soname,libnccl.so.2")
    path = f"-Wl,--{tags}-new-dtags,-rpath,$ORIGIN/../../nvidia/nccl/lib"
    shared_library(venv.site / "torch/lib/libtorch_python.so", calling(*calls), library, path)
    write(venv.site / "nvidia_nccl_cu12-2.27.3.dist-info/RECORD", f"nvidia/nccl/lib/libnccl.so.2,,{size(library)}\n")
    return library


def size(path):
    return path.stat().st_size


@pytest.mark.parametrize(
    ("tags", "calls", "version", "status"),
    [
        ("enable", "ncclCommSplit", "2.12.7", "fail"),
        ("enable", "ncclInit", "2.12.7", "warn"),
        ("enable", "ncclInit", "2.30.1", "pass"),
        ("disable", "ncclCommSplit", "2.12.7", "pass"),  # an RPATH comes before LD_LIBRARY_PATH
    ],
)
def test_the_library_path_shadows_torchs_own(venv, tmp_path, tags, calls, version, status):
    torch_with_nccl(venv, tags, calls)
    other = shared_library(tmp_path / f"cuda/libnccl.so.{version}", OLD_NCCL, "-Wl,-soname,libnccl.so.2")
    other.with_name("libnccl.so.2").symlink_to(other)
    path = f"/opt/keep:{other.parent}"
    verdict = venv.judge("import torch", LD_LIBRARY_PATH=path)
    assert verdict.status == status
    assert ("undefined symbol" in venv.error(LOAD_TORCH, LD_LIBRARY_PATH=path)) == (status == "fail")
    assert ("export LD_LIBRARY_PATH=/opt/keep" in text_of(verdict)) == (status != "pass")


def test_a_second_wheel_overwrites_torchs_own(venv):
    library = torch_with_nccl(venv, "disable", "ncclCommSplit")
    record = venv.site / "nvidia_nccl_cu11-2.14.3.dist-info/RECORD"
    write(record, "nvidia/nccl/lib/libnccl.so.2,,1\n")
    assert venv.judge("import torch").status == "pass"  # torch's was installed last
    shared_library(library, OLD_NCCL, "-Wl,-soname,libnccl.so.2")
    write(record, f"nvidia/nccl/lib/libnccl.so.2,,{size(library)}\n")
    verdict = venv.judge("import torch")
    assert "undefined symbol: ncclCommSplit" in venv.error(LOAD_TORCH)
    assert verdict.status == "fail" and "uninstall -y nvidia-nccl-cu11" in text_of(verdict)


def test_cudnn_opens_its_parts_through_the_library_path(venv, tmp_path):
    folder = venv.site / "nvidia/cudnn/lib"
    front = shared_library(folder / "libcudnn.so.8", "", "-Wl,-soname,libcudnn.so.8,--enable-new-dtags,-rpath,$ORIGIN")
    shared_library(folder / "libcudnn_cnn_train.so.8")
    shared_library(venv.site / "torch/lib/libtorch_python.so", "", front, f"-Wl,--disable-new-dtags,-rpath,{folder}")
    (venv.site / "nvidia_cudnn_cu12-8.9.2.26.dist-info").mkdir()
    older = shared_library(tmp_path / "cuda/libcudnn_cnn_train.so.8.6.0")
    older.with_name("libcudnn_cnn_train.so.8").symlink_to(older)
    assert "an older libcudnn" in venv.judge("import torch", LD_LIBRARY_PATH=str(older.parent)).summary


@pytest.mark.parametrize(
    ("version", "variables", "status"),
    [("0.45.0", {}, "warn"), ("0.50.0", {}, "pass"), ("0.50.0", {"BNB_CUDA_VERSION": "117"}, "warn")],
)
def test_bitsandbytes_without_a_library_for_this_torch(venv, version, variables, status):
    venv.install("bitsandbytes", version)
    write(venv.site / "bitsandbytes/libbitsandbytes_cuda126.so")
    assert venv.judge("import bitsandbytes", **variables).status == status


@pytest.mark.cuda_torch
def test_bitsandbytes_own_loader_agrees(monkeypatch):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    from bitsandbytes.cextension import get_cuda_bnb_library_path

    shipped = os.listdir(bitsandbytes.__path__[0])
    for major, minor in [(11, 7), (11, 8), (12, 0), (12, 5), (12, 9), (13, 0), (13, 4), (14, 0)]:
        specs = SimpleNamespace(cuda_version_tuple=(major, minor), cuda_version_string=f"{major}{minor}")
        ours = bitsandbytes_library(shipped, bitsandbytes.__version__, f"{major}.{minor}", {})
        assert ours == get_cuda_bnb_library_path(specs).name


def problems_here(tmp_path, *packages):
    script = write(tmp_path / "train.py", f"import {', '.join(packages)}\n")
    done = run_preflight("--format", "json", "--gpu", "a100-80gb", "--", sys.executable, script)
    checks = {one["id"]: one["status"] for one in json.loads(done.stdout)["checks"]}
    return checks["python.packages"], checks["cuda.extensions"]


def test_this_environment_is_quiet(tmp_path):
    assert problems_here(tmp_path, "torch", "numpy", "transformers", "peft", "yaml", "PIL")[0] == "pass"


@pytest.mark.cuda_torch
def test_a_cuda_environment_is_quiet(tmp_path):
    packages = ("torch", "torchvision", "transformers", "peft", "bitsandbytes", "torchao")
    for name in packages:
        importlib.util.find_spec(name) or pytest.skip(f"no {name}")
    assert problems_here(tmp_path, *packages) == ("pass", "pass")


def test_a_snapshot_keeps_the_versions(tmp_path):
    assert run_preflight("snapshot", "-o", tmp_path / "node.json").returncode == 0
    machine = machine_from(json.loads((tmp_path / "node.json").read_text()), "node.json")
    assert machine.package_version("PyTest") == pytest.__version__
    assert machine.package_version("no-such-package") is None
