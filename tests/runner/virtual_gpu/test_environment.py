"""The side that starts a run. It needs no torch."""

import os
import subprocess
import sys

import pytest

from preflight.records.gpu import Gpu
from preflight.records.units import GiB
from preflight.runner import virtual_gpu
from tests.runner.virtual_gpu.harness import cards

LIST_CARDS = """\
import pynvml as nvml
nvml.nvmlInit()
for card in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())):
    memory = nvml.nvmlDeviceGetMemoryInfo(card)
    print(nvml.nvmlDeviceGetName(card), memory.total >> 20, *nvml.nvmlDeviceGetCudaComputeCapability(card), sep="|")
"""

pytestmark = pytest.mark.skipif(bool(virtual_gpu.why_unavailable()), reason=str(virtual_gpu.why_unavailable()))


def output(command, gpus, folder, **options):
    env = os.environ | virtual_gpu.environment(gpus, str(folder), **options)
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.splitlines()


def test_nvml_shows_the_virtual_cards_and_fills_in_what_a_machine_file_leaves_out(tmp_path):
    gpus = [*cards("4090"), Gpu(name="Tesla T4"), Gpu(name="Odd; one", memory=10 * GiB, capability="8.6")]
    assert output([sys.executable, "-c", LIST_CARDS], gpus, tmp_path) == [
        "NVIDIA GeForce RTX 4090|24074|8|9",
        "Tesla T4|14930|7|5",
        "Odd, one|10240|8|6",
    ]


def test_a_shell_script_sees_the_targets_cpus(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert output(["nproc"], (), tmp_path, cpus=224) == ["224"]


def test_the_jobs_own_preloads_and_library_path_are_kept(tmp_path):
    variables = virtual_gpu.environment(
        (), str(tmp_path), base={"LD_PRELOAD": "libtcmalloc.so", "LD_LIBRARY_PATH": "/x"}
    )
    assert variables["LD_PRELOAD"].endswith("libcuda.so.1:libtcmalloc.so")
    assert variables["LD_LIBRARY_PATH"].endswith(":/x")


def test_a_fault_is_named_once(tmp_path):
    call = "import ctypes; driver = ctypes.CDLL('libcuda.so.1'); print(driver.cuMemAlloc_v2(), driver.cuMemAlloc_v2())"
    assert virtual_gpu.faults(str(tmp_path)) == ()
    assert output([sys.executable, "-c", call], (), tmp_path) == ["801 801"]
    assert virtual_gpu.faults(str(tmp_path)) == ("the virtual GPU does not answer cuMemAlloc_v2",)


def test_a_missing_library_is_explained(monkeypatch):
    monkeypatch.setattr(virtual_gpu, "LIBRARY", "/nowhere")
    assert "C compiler" in virtual_gpu.why_unavailable()


def test_addresses_never_run_out_and_are_not_given_twice(tmp_path):
    script = """\
import ctypes
driver, pointer, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), 30 << 30
def allocate():
    assert driver.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
    return pointer.value
kept = allocate()
for _ in range(5000):
    assert abs(allocate() - kept) >= size
    driver.cudaFree(pointer)
print("done")
"""
    assert output([sys.executable, "-c", script], cards("H100"), tmp_path) == ["done"]


def test_nvml_answers_what_launchers_and_trackers_ask(tmp_path):
    script = """\
import pynvml as nvml
nvml.nvmlInit()
card = nvml.nvmlDeviceGetHandleByUUID(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(1)))
same = nvml.nvmlDeviceGetHandleByPciBusId(nvml.nvmlDeviceGetPciInfo(card).busId)
print(nvml.nvmlDeviceGetIndex(same), *map(hex, nvml.nvmlDeviceGetCpuAffinity(card, 2)))
print(nvml.nvmlDeviceGetPowerUsage(card) / nvml.nvmlDeviceGetEnforcedPowerLimit(card))
print(nvml.nvmlDeviceGetGraphicsRunningProcesses(card))
try:
    nvml.nvmlDeviceGetFanSpeed(card)
except nvml.NVMLError_NotSupported:
    print("no fan")
"""
    said = output([sys.executable, "-c", script], cards("H100:2"), tmp_path, cpus=68)
    assert said == ["1 0xffffffffffffffff 0xf", "0.0", "[]", "no fan"]
