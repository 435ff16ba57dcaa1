"""torch and its extensions, in environments made of real binaries."""

import json
import os
import shutil
import subprocess

import pytest

from preflight.machine.file import machine_data, machine_from
from preflight.records.software import KernelGroup, Torch
from preflight.records.spec import JobSpec
from tests.stubs import nvml
from tests.stubs.binaries import REMOVED_SYMBOL, TORCH_SYMBOLS, calling, shared_library, tool, write
from tests.support import run_preflight

LINKED = calling(*TORCH_SYMBOLS.values())
UNLINKED = LINKED + calling(REMOVED_SYMBOL)


def test_torch_is_read_and_never_imported(env):
    (env.site / "nvidia_nccl_cu12-2.27.3.dist-info").mkdir()
    archs = ("sm_75", "sm_80", "sm_90a", "compute_90")
    assert env.probe().torch == Torch(True, "2.8.0+cu128", "cuda", "12.8", archs, "2.27.3")


def test_without_the_list_torchs_kernels_tell(env, kernels):
    shared_library(env.site / "torch/lib/libtorch_python.so")
    shared_library(env.site / "torch/lib/libtorch_cuda.so", "", kernels.ampere)
    assert env.probe().torch.archs == ("sm_86",)


@pytest.mark.parametrize(
    ("source", "flavour"),
    [("cuda = None\nhip = None", "cpu"), ("cuda = None\nhip: Optional[str] = '6.2'", "rocm"), ("\0junk", None)],
)
def test_other_builds_of_torch(env, source, flavour):
    write(env.site / "torch/version.py", source)
    assert env.probe().torch == Torch(installed=True, flavour=flavour)


def test_torch_is_absent_only_when_its_metadata_is_too(env):
    shutil.rmtree(env.site / "torch")
    assert env.probe().torch.installed is False
    (env.site / "torch-2.9.0a0.dist-info").mkdir()
    assert env.probe().torch.installed is None


def test_an_extension_is_read_from_its_binaries(env, kernels):
    shared_library(env.site / "ops/cuda/_C.cpython-38-x86_64-linux-gnu.so", LINKED, kernels.turing, kernels.ampere)
    shared_library(env.site / "ops/cuda/_C.cpython-311-x86_64-linux-gnu.so", UNLINKED, kernels.special)
    shared_library(env.site / "plain/_speedups.so")
    write(env.site / "ops-1.2.dist-info/WHEEL", "Tag: cp38-cp38-linux_x86_64")
    machine = env.probe()
    (ops,) = machine.extensions
    assert (ops.name, ops.version, ops.archs) == ("ops", "1.2", ("sm_75", "sm_86", "compute_75"))
    assert ops.groups == (KernelGroup(("sm_75", "compute_75"), 1), KernelGroup(("sm_86",), 1))
    assert ops.missing_symbols == ()
    assert machine_from(json.loads(json.dumps(machine_data(machine))), "file") == machine


def test_symbols_that_this_torch_lacks(env, kernels):
    shared_library(env.site / "stale.so", UNLINKED, kernels.ampere)
    shared_library(env.site / "cpu_only.so", UNLINKED, env.site / "torch/lib/libc10.so")
    shared_library(env.site / "own/_C.so", UNLINKED, kernels.ampere)
    shared_library(env.site / "own/libown.so", f"void {REMOVED_SYMBOL}(void) {{}}")
    found = {name: one.missing_symbols for name, one in env.extensions().items()}
    assert found == {"stale": (REMOVED_SYMBOL,), "cpu_only": (REMOVED_SYMBOL,), "own": ()}
    write(env.site / "torch/lib/libtorch_cpu.so", "truncated")
    assert env.extensions()["stale"].missing_symbols is None


def test_eggs_editable_installs_and_the_jobs_folder(env, kernels, tmp_path):
    for path in (env.site / "a-1.0.egg/egg_ops.so", tmp_path / "src/hooked/_C.so", tmp_path / "job/local/_C.so"):
        shared_library(path, "", kernels.ampere)
    write(env.site / "easy-install.pth", "./a-1.0.egg\nimport os; os.abort()\n")
    write(env.site / "__editable___x_finder.py", f"MAPPING: dict[str, str] = {{'hooked': '{tmp_path}/src/hooked'}}")
    assert set(env.extensions()) == {"egg_ops", "hooked"}
    assert env.extensions({"requires.extensions": ["local"]})["local"].archs == ("sm_86",)


def test_required_packages_without_a_binary(env):
    write(env.site / "built_later/csrc/kernel.cu")
    write(env.site / "pure/__init__.py")
    (env.site / "hooked-1.0.dist-info").mkdir()
    found = env.extensions({"requires.extensions": ["built_later", "pure", "hooked", "absent"]})
    assert {name: one.source_only for name, one in found.items()} == {"built_later": True, "pure": None, "hooked": None}


@pytest.mark.parametrize("layout", ["tinycudann_bindings/_{}_C.so", "tinycudann_bindings_{}/_C.so"])
def test_tinycudann_keeps_a_build_per_capability(env, kernels, layout):
    write(env.site / "tinycudann/__init__.py")
    shared_library(env.site / layout.format(75), LINKED, kernels.turing)
    shared_library(env.site / layout.format(86), LINKED, kernels.ampere)
    assert {name: one.builds for name, one in env.extensions().items()} == {"tinycudann": ("7.5", "8.6")}


def test_only_the_library_that_bitsandbytes_loads_counts(env, kernels):
    for cuda, code in (("118", kernels.turing), ("126", kernels.ampere), ("130", kernels.special)):
        shared_library(env.site / f"bitsandbytes/libbitsandbytes_cuda{cuda}.so", "", code)
    assert env.extensions()["bitsandbytes"].archs == ("sm_86",)
    assert "sm_75" in env.extensions(BNB_CUDA_VERSION="118")["bitsandbytes"].archs


def test_pipes_loops_and_junk_leave_the_targets_unknown(env, kernels):
    shared_library(env.site / "ops/_C.so", "", kernels.ampere)
    write(env.site / "ops/cut.so", "\x7fELF")
    for path in ("ops/pipe.so", "pipe.pth"):
        os.mkfifo(env.site / path)
    os.symlink("loop", env.site / "ops/loop")
    os.symlink("..", env.site / "ops/up")
    assert env.extensions()["ops"].archs is None


def test_builds_in_torchs_cache_and_their_locks(env, kernels, tmp_path):
    cache = tmp_path / ".cache/torch_extensions"
    shared_library(cache / "py38_cu128/fused/fused.so", LINKED, kernels.ampere)
    write(cache / "py311_cu128/other/lock")
    stale = write(cache / "py38_cu128/killed/lock")
    os.utime(stale, (0, 0))
    with write(cache / "py38_cu128/fused/lock").open():  # as a running build holds it
        machine = env.probe()
    assert [(one.name, one.jit) for one in machine.extensions] == [("fused", True)]
    assert [(lock.path, lock.age_seconds > 10**9) for lock in machine.jit.locks] == [(str(stale), True)]
    assert len(env.probe(TORCH_EXTENSIONS_DIR=str(cache / "py311_cu128")).jit.locks) == 1


def test_nvcc_is_read_and_never_run(env, tmp_path):
    assert env.probe().jit.tools == ()
    write(tmp_path / "cuda/bin/nvcc", f"#!/bin/sh\n: > {tmp_path}/ran").chmod(0o755)
    assert (env.probe().jit.nvcc, env.probe().jit.tools) == (None, ("nvcc",))
    write(tmp_path / "cuda/include/cuda_runtime_api.h", "#define CUDART_VERSION  12040\n")
    assert env.probe().jit.nvcc == "12.4"
    assert not (tmp_path / "ran").exists()


def test_nvccs_own_version_beats_the_headers_beside_it(env, tmp_path):
    nvcc = tool("nvcc")
    printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    write(tmp_path / "cuda/include/cuda_runtime_api.h", "#define CUDART_VERSION  9000\n")
    (tmp_path / "cuda/bin").mkdir()
    (tmp_path / "cuda/bin/nvcc").symlink_to(nvcc)
    assert f"release {env.probe().jit.nvcc}," in printed


def test_a_toolkit_that_only_the_run_knows_is_unknown(env):
    assert env.probe(JobSpec(exported={"CUDA_HOME": "$EBROOTCUDA"})).jit.tools is None


def test_what_else_a_build_needs(env, tmp_path):
    jit = env.probe().jit
    assert (jit.python_headers, jit.triton_cache, jit.operators) == (False, False, None)
    write(tmp_path / "venv/include/python3.8/Python.h")
    write(tmp_path / ".triton/cache/ABC/cuda_utils.so")
    write(env.site / "deepspeed/__init__.py")
    write(env.site / "deepspeed/git_version_info_installed.py", "installed_ops={'cpu_adam': True, 'fused_adam': False}")
    jit = env.probe().jit
    assert (jit.python_headers, jit.triton_cache, jit.operators) == (True, True, ("cpu_adam",))


def test_the_command_and_its_snapshot_agree(env, kernels, tmp_path):
    shared_library(env.site / "tinycudann_bindings/_75_C.so", LINKED, kernels.turing)
    shared_library(env.site / "ops.so", LINKED, kernels.ampere)
    driver = nvml.environment(nvml.build(tmp_path / "driver"), 2, cuda="13.9") | {"HOME": str(tmp_path)}
    job = ("--format", "json", "--nproc", 2, "--set", "requires.extensions=[tinycudann, ops]")

    def cuda_checks(*arguments):
        checks = json.loads(run_preflight(*job, *arguments, env=driver).stdout)["checks"]
        return {one["id"]: one for one in checks if one["id"].startswith("cuda.")}

    live = cuda_checks("--python", env.python)
    assert [id for id, one in live.items() if one["status"] in ("warn", "fail")] == ["cuda.extensions"]
    assert live["cuda.extensions"]["summary"] == "ops has no code for the A100-SXM4-80GB (and 1 more)"
    assert run_preflight("snapshot", "--python", env.python, "-o", "node.json", env=driver).returncode == 0
    assert cuda_checks("--machine", "node.json") == live
